"""Placeholder nodes for the host's plugins, in a run where the host collects nothing."""

import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest

from pytest_sandbox.compat import pytest_private

#: A node's kind, class name, name, id, path, parent index or -1, line, title, function name (if
#: parametrized), docstring and own marks.
Outline = Any
_COLLECTORS: dict[str, type[pytest.Collector]] = {
    cls.__name__: cls
    for cls in (
        pytest.Class,
        pytest.Module,
        pytest.File,
        pytest.Package,
        pytest.Dir,
        pytest.Collector,
    )
}


class RemoteItem(pytest.Item):
    """A placeholder for a sandboxed test. Initialized lazily, since most are only counted."""

    @classmethod
    def from_nodeid(cls, session: pytest.Session, nodeid: str) -> "RemoteItem":
        item = object.__new__(cls)
        vars(item)["_pending"] = session, nodeid
        return item

    def __getattr__(self, name: str) -> Any:
        if "_pending" not in vars(self):
            raise AttributeError(
                f"{name!r} of a test is only known in its sandbox. Name the plugin that needs it "
                "in the ini key sandbox_worker_plugins."
            )
        session, nodeid = vars(self).pop("_pending")
        path = session.config.rootpath / nodeid.partition("::")[0]
        super().__init__(nodeid.rpartition("::")[2], session, nodeid=nodeid, path=path)
        return getattr(self, name)

    def runtest(self) -> None:
        raise NotImplementedError("this test runs in a sandbox")


def build_outline(items: Sequence[pytest.Item]) -> list[Outline]:
    """Serialize `items` and their ancestors, parents first."""
    indices: dict[int, int] = {}
    rows: list[Outline] = []
    for node in (node for item in items for node in item.listchain()[1:]):
        if id(node) in indices:
            continue
        indices[id(node)] = len(rows)
        kind = next((name for name, cls in _COLLECTORS.items() if isinstance(node, cls)), "Item")
        _, line, title = node.location if isinstance(node, pytest.Item) else ("", None, "")
        if isinstance(node, pytest.Class):
            line = node.reportinfo()[1]
        function = getattr(node, "originalname", "") if hasattr(node, "callspec") else ""
        doc = getattr(vars(node).get("_obj"), "__doc__", None)
        marks = [(mark.name, list(mark.args), dict(mark.kwargs)) for mark in node.own_markers]
        identity = type(node).__name__, node.name, node.nodeid, str(node.path)
        parent = indices.get(id(node.parent), -1)
        # Each item would repeat all the parameters of its function.
        marks = [mark for mark in marks if mark[0] != "parametrize"]
        rows.append((kind, *identity, parent, line, title, function, str(doc or ""), marks))
    return rows


class RemoteTree:
    """Creates placeholder items, with parents, locations and marks if `rows` describes them."""

    def __init__(self, session: pytest.Session, rows: Iterable[Outline]) -> None:
        self._session = session
        self._nodes: list[Any] = []
        self._rows: dict[str, Outline] = {}
        self._items: dict[str, pytest.Item] = {}
        for row in rows:
            if row[0] == "Item":
                self._rows[row[3]] = row
            self._nodes.append(None if row[0] == "Item" else self._build_node(row, row[3]))

    def get_item(self, nodeid: str, display_id: str | None = None) -> pytest.Item:
        display_id = display_id or nodeid
        if nodeid not in self._rows:
            return RemoteItem.from_nodeid(self._session, display_id)
        if display_id not in self._items:
            self._items[display_id] = self._build_node(self._rows[nodeid], display_id)
        return self._items[display_id]

    def _build_node(self, row: Outline, nodeid: str) -> Any:
        kind, class_name, name, _, path, parent_index, line, title, function, doc, marks = row
        parents = self._nodes[parent_index : parent_index + 1] if parent_index >= 0 else []
        parent = next(filter(None, parents), self._session)
        node = object.__new__(_make_node_class(class_name, _COLLECTORS.get(kind, RemoteItem)))
        base = pytest.Item if isinstance(node, RemoteItem) else pytest.Collector
        base.__init__(node, name, parent, nodeid=nodeid, path=Path(path))
        node.own_markers += (pytest_private.create_mark(*fields) for fields in marks)
        node.keywords.update({mark.name: mark for mark in node.own_markers})
        # With `obj` set, pytest never imports the node's module.
        node.obj = SimpleNamespace(__doc__=doc or None, __name__=function or name)
        if kind == "Class":
            node.obj = _make_located_class(node, line, doc)
        elif kind == "Item":
            node.location = (nodeid.partition("::")[0], line, title)
            node.originalname = function or name
            if function:
                node.callspec = SimpleNamespace(id=name.partition("[")[2][:-1], params={})
        return node


@cache
def _make_node_class(name: str, base: type) -> Any:
    """Return a subclass of `base` called `name`, since pytest displays nodes by class name."""
    return type(base)(name if name.isidentifier() else "Node", (base,), {"collect": tuple})


def _make_located_class(node: pytest.Class, line: int | None, doc: str) -> type:
    """Return an empty class that `inspect` locates at `line`, which is how editors find it."""
    module = f"<remote {node.path}>"
    if node.path.is_relative_to(node.config.rootpath) and node.path.suffix == ".py":
        sys.modules.setdefault(module, ModuleType(module)).__file__ = str(node.path)
    qualified = ".".join(
        ancestor.name for ancestor in node.listchain() if isinstance(ancestor, pytest.Class)
    )
    attributes = {
        "__module__": module,
        "__qualname__": qualified,
        "__firstlineno__": (line or 0) + 1,
    }
    return type("Remote", (), attributes | {"__doc__": doc or None})


def make_failed_call(report: pytest.TestReport | pytest.CollectReport) -> pytest.CallInfo[None]:
    """Return a CallInfo whose exception has the same name and message as `report`'s."""
    message = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
    name, colon, text = str(message).partition(": ")
    name = name.rpartition(".")[2]
    if not (colon and name.isidentifier()):
        name, text = "AssertionError" if message.startswith("assert") else "Exception", message

    def raise_error() -> None:
        raise type(name, (Exception,), {"__module__": "builtins"})(text)

    when: Any = report.when
    return pytest.CallInfo.from_call(raise_error, when)
