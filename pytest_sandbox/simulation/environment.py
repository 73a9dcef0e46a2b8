"""Merges several profiles into one simulated environment."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.simulation import markers
from pytest_sandbox.simulation.metadata.services import KubernetesApi, MetadataService
from pytest_sandbox.simulation.paths import normalize_path
from pytest_sandbox.simulation.profile import Profile, is_bare_name


class SimulatedEnvironment(NamedTuple):
    """The merged variables, files, identity and services of the simulated machine."""

    #: The profiles that were requested, joined by "+".
    name: str
    provider: str
    resembles: str | None
    env: dict[str, str]
    #: Variables to take out of the real environment, beyond the known markers.
    unset: list[str]
    #: Paths may start with "~/" or be relative until `resolve_paths()` is called.
    files: dict[str, bytes]
    dirs: list[str]
    #: Real paths that must seem absent.
    hidden: list[str]
    #: Python modules to stub.
    modules: list[str]
    user: str | None
    hostname: str
    services: list[MetadataService]

    def resolve_paths(self, home: str, cwd: str) -> "SimulatedEnvironment":
        """Return a copy with every path made absolute against `home` and `cwd`."""

        def resolve_path(path: str) -> str:
            path = path.replace(os.path.sep, "/")
            path = home + path[1:] if path.startswith("~/") else path
            return normalize_path(os.path.join(cwd, path))

        files = {resolve_path(path): content for path, content in self.files.items()}
        dirs = list(map(resolve_path, self.dirs))
        for path in (*files, *(f"{directory}/" for directory in dirs)):
            parent = path
            while parent := parent.rpartition("/")[0]:
                if parent in files:
                    raise InvalidValueError(
                        f"profile {self.name!r}: key 'files' makes {parent} a file, but {path} "
                        "needs it to be a directory. Fix: remove one of the two."
                    )
        return self._replace(files=files, dirs=dirs, hidden=list(map(resolve_path, self.hidden)))


def get_working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        return "/deleted"


def merge_profiles(name: str, layers: Sequence[Profile]) -> SimulatedEnvironment:
    """Merge `layers`, which are ordered most specific first."""
    env: dict[str, str] = {}
    files: dict[str, bytes] = {}
    dirs: list[str] = []
    removed: list[str] = []
    modules: list[str] = []
    tables: list[dict[str, Any]] = []
    api: dict[str, Any] = {}
    for layer in reversed(layers):
        prefixes = tuple(normalize_path(path) + "/" for path in layer.without)
        removed += layer.without
        env = {key: value for key, value in env.items() if key not in layer.without} | layer.env
        files = {path: text for path, text in files.items() if not f"{path}/".startswith(prefixes)}
        files |= {normalize_path(path): content for path, content in layer.files.items()}
        dirs = [path for path in dirs if not f"{path}/".startswith(prefixes)]
        dirs += map(normalize_path, layer.dirs)
        modules = [module for module in modules if module not in layer.without] + layer.modules
        api |= layer.kubernetes_api
        if "protocol" in layer.metadata:
            tables.insert(0, layer.metadata)
        elif layer.metadata:
            _merge_service(tables, layer)

    def get_first(field: str) -> Any:
        return next(filter(None, (getattr(layer, field) for layer in layers)), None)

    user = get_first("user") or (markers.PLAIN_USER if markers.is_marker_account() else None)
    if user:
        home = "/root" if user == "root" else f"/home/{user}"
        account = {"HOME": home, "LOGNAME": user, "USER": user}
        env = {key: value for key, value in account.items() if key not in removed} | env
        dirs.append(env.get("HOME") or home)
    if get_first("fault") and not tables:  # such as a network that drops packets to that address
        tables.append({"protocol": "plain"})
    services = [MetadataService(**table, fault=get_first("fault")) for table in tables]
    providers = (layer.provider for layer in layers if layer.provider not in (None, "unknown"))
    return SimulatedEnvironment(
        name=name,
        provider=next(providers, None) or "unknown",
        resembles=get_first("resembles"),
        env=env,
        unset=removed,
        files={"/etc/hostname": os.fsencode(get_first("hostname") + "\n")} | files,
        dirs=dirs,
        hidden=[*markers.PATHS, *(path for path in removed if not is_bare_name(path))],
        modules=modules,
        user=user,
        hostname=get_first("hostname"),
        services=[*services, KubernetesApi(api)] if api else services,
    )


def _merge_service(tables: list[dict[str, Any]], layer: Profile) -> None:
    if not tables:
        raise InvalidValueError(
            f"{layer.path}: key 'metadata.protocol' is missing, and no layer below has a service "
            'to amend. Fix: add `protocol = "plain"`, or extend a cloud\'s profile.'
        )
    documents = tables[0].get("documents", {}) | layer.metadata.get("documents", {})
    tables[0] = tables[0] | layer.metadata | {"documents": documents}
