"""Reads and validates profiles: TOML files that each describe a machine."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from pytest_sandbox.errors import InvalidValueError, suggest_choice
from pytest_sandbox.network.addresses import try_parse_address
from pytest_sandbox.routing.overrides import FAULTS, HOST_NAME, MODULE_NAME, USER_NAME
from pytest_sandbox.simulation.metadata.protocols import PROTOCOLS
from pytest_sandbox.simulation.paths import DMI_DIRECTORY

FORMAT_VERSION = 1
SIZE_LIMIT = 1 << 20

_TEXT = (str, "text in quotes")
_TEXTS = (list, 'a list of texts, such as ["a", "b"]')
_TABLE = (dict, "a table")
_KEYS = {
    "version": (int, "a whole number"),
    **dict.fromkeys(("description", "provider", "resembles", "user", "hostname"), _TEXT),
    **dict.fromkeys(("extends", "without", "dirs", "modules", "sources", "inferred"), _TEXTS),
    **dict.fromkeys(("env", "files", "dmi", "metadata", "kubernetes_api"), _TABLE),
}
_SERVICE_KEYS = {
    "protocol": _TEXT,
    "hosts": _TEXTS,
    "port": (int, "a whole number"),
    "tokens": _TEXT,
    "documents": _TABLE,
}
_TOKEN_MODES = ("required", "optional", "unreachable")


class Profile(NamedTuple):
    """One layer of a simulated machine."""

    name: str
    path: str
    description: str
    #: The expected detection result. None inherits it from the profiles in `extends`.
    provider: str | None
    #: For a lookalike: the provider that it could be taken for.
    resembles: str | None
    extends: list[str]
    #: Variables, paths and modules to take out of the layers below.
    without: list[str]
    env: dict[str, str]
    files: dict[str, bytes]
    dirs: list[str]
    #: Python modules to stub.
    modules: list[str]
    user: str | None
    hostname: str | None
    #: The [metadata] table. Without `protocol` it amends the service of the layer below.
    metadata: dict[str, Any]
    #: The Kubernetes API server's documents, by URL path.
    kubernetes_api: dict[str, Any]
    sources: list[str]
    inferred: list[str]
    #: The injected metadata service fault. Only set by overrides.
    fault: str | None = None


def normalize_name(text: str) -> str:
    return re.sub(r"[\s_]+", "-", text.strip().lower())


def is_bare_name(text: str) -> bool:
    return {"/", "\\", "."}.isdisjoint(text)


def read_profile(path: str) -> Profile:
    try:
        if not os.path.isfile(path):
            raise InvalidValueError(f"{path}: no such profile file. Fix: correct the path.")
        with open(path, "rb") as file:
            content = file.read(SIZE_LIMIT + 1)
        if len(content) > SIZE_LIMIT:
            raise InvalidValueError(f"{path}: a profile may hold 1 MiB. Fix: shorten its [files].")
        table = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InvalidValueError(f"{path}: {error.strerror}. Fix: make the file readable.") from None
    except UnicodeDecodeError:
        raise InvalidValueError(
            f"{path}: not UTF-8, which TOML must be. Fix: save it as UTF-8."
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidValueError(
            f"{path}: not valid TOML: {error}. Fix: correct that line; paths and text need quotes."
        ) from None
    return _ProfileParser(path).parse_profile(
        normalize_name(os.path.basename(path)[: -len(".toml")]), table
    )


def from_overrides(
    env: Mapping[str, str | None] | None = None,
    files: Mapping[str, str | bytes | None] | None = None,
    dirs: Iterable[str] = (),
    user: str | None = None,
    hostname: str | None = None,
    modules: Iterable[str] = (),
    metadata: str | None = None,
) -> Profile:
    """Convert the arguments of `simulate()` to a profile that overrides the others."""
    table: dict[str, Any] = {"version": FORMAT_VERSION, "without": []}
    parser = _ProfileParser("simulate()")
    for key, mapping in (("env", env), ("files", files)):
        if not isinstance(mapping, Mapping | None):
            parser.reject_key(key, f"is {mapping!r}", "give a dict")
        named = {_to_text(name): value for name, value in (mapping or {}).items()}
        table[key] = {name: value for name, value in named.items() if value is not None}
        for name in named.keys() - table[key].keys():
            # In `without`, a bare word is a variable.
            table["without"].append(f"./{name}" if key == "files" and is_bare_name(name) else name)
    table["dirs"] = dirs if isinstance(dirs, str) else list(map(_to_text, dirs))
    table["modules"] = modules if isinstance(modules, str) else list(modules)
    table |= {
        k: value for k, value in (("user", user), ("hostname", hostname)) if value is not None
    }
    if metadata is not None and (metadata := str(metadata).strip().lower()) not in FAULTS:
        raise InvalidValueError(
            f"metadata={metadata!r} is not known. {suggest_choice(metadata, FAULTS)}"
        )
    return parser.parse_profile("overrides", table)._replace(fault=metadata)


def _to_text(name: object) -> str:
    return os.fsdecode(name) if isinstance(name, os.PathLike | bytes) else str(name)


class _ProfileParser:
    """Converts a TOML table to a `Profile`, raising InvalidValueError for invalid keys."""

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def reject_key(self, key: str, problem: str, fix: str) -> NoReturn:
        raise InvalidValueError(f"{self.origin}: key {key!r} {problem}. Fix: {fix.rstrip('.')}.")

    def parse_profile(self, name: str, table: dict[str, Any]) -> Profile:
        self._check_version(table.get("version"))
        self._check_types(table, _KEYS)
        for key, pattern in (("user", USER_NAME), ("hostname", HOST_NAME)):
            if key in table and not re.fullmatch(pattern, table[key]):
                fix = "use a short name made of letters, digits, '.', '_' and '-'"
                self.reject_key(key, f"is {table[key]!r}", fix)
        if "resembles" in table and normalize_name(table.get("provider", "unknown")) != "unknown":
            self.reject_key(
                "resembles", "marks a machine that has no provider", "remove 'provider'"
            )
        env = self._parse_string_table(table, "env")
        for variable, value in env.items():
            if not variable or "=" in variable or isinstance(value, bytes) or "\0" in value:
                self.reject_key(f"env.{variable}", "cannot be a variable", 'write NAME = "text"')
        files = self._parse_string_table(table, "files")
        files |= {
            f"{DMI_DIRECTORY}/{k}": f"{v}\n"
            for k, v in self._parse_string_table(table, "dmi").items()
        }
        for key, paths in (("files", files), ("dirs", table.get("dirs", []))):
            for path in paths:
                if "\0" in path or not path.strip("/.~ "):
                    self.reject_key(key, f"holds the path {path!r}", 'name one like "/etc/example"')
        for module in table.get("modules", ()):
            if not re.fullmatch(MODULE_NAME, module):
                self.reject_key("modules", f"holds {module!r:.80}", 'name one like "google.colab"')
        self._check_inferred(table)
        directories = [path for path in files if path.endswith("/")]
        return Profile(
            name=name,
            path=self.origin,
            description=table.get("description", ""),
            provider="unknown" if "resembles" in table else table.get("provider"),
            resembles=table.get("resembles"),
            extends=table.get("extends", []),
            without=table.get("without", []),
            env=env,
            files={
                path: content if isinstance(content, bytes) else os.fsencode(content)
                for path, content in files.items()
                if path not in directories
            },
            dirs=table.get("dirs", []) + directories,
            modules=table.get("modules", []),
            user=table.get("user"),
            hostname=table.get("hostname"),
            metadata=self._parse_service(table.get("metadata", {})),
            kubernetes_api=self._parse_documents(table.get("kubernetes_api", {}), "kubernetes_api"),
            sources=table.get("sources", []),
            inferred=table.get("inferred", []),
        )

    def _check_version(self, version: object) -> None:
        if type(version) is int and version > FORMAT_VERSION:
            self.reject_key("version", f"is {version}, a newer format", "upgrade pytest-sandbox")
        if type(version) is not int or version != FORMAT_VERSION:
            problem = "is missing" if version is None else f"is {version!r}"
            self.reject_key("version", problem, f"start the file with `version = {FORMAT_VERSION}`")

    def _check_types(
        self, table: dict[str, Any], keys: Mapping[str, tuple[type, str]], prefix: str = ""
    ) -> None:
        for key, value in table.items():
            if key not in keys:
                self.reject_key(prefix + key, "is unknown", suggest_choice(key, keys))
            kind, expected = keys[key]
            items = value if isinstance(value, list) else ()
            if type(value) is not kind or not all(isinstance(item, str) for item in items):
                self.reject_key(prefix + key, f"is {value!r:.80}", f"make it {expected}")

    def _parse_string_table(self, table: dict[str, Any], key: str) -> dict[str, Any]:
        for name, value in table.get(key, {}).items():
            # TOML puts every line after [env] into that table, whatever the writer meant.
            if name in _KEYS and isinstance(value, _KEYS[name][0]):
                fix = f"move it above the first [table] (a file of that name is './{name}')"
                self.reject_key(f"{key}.{name}", "looks like a top-level key", fix)
            if not isinstance(value, str | bytes):
                what = "a name that has a dot" if isinstance(value, dict) else "the value"
                self.reject_key(
                    f"{key}.{name}", f"is {value!r:.80}, not text", f"put {what} in quotes"
                )
        return dict(table.get(key, {}))

    def _check_inferred(self, table: dict[str, Any]) -> None:
        facts = [*table, *table.get("dirs", ())]
        facts += [name for key in ("env", "files", "dmi") for name in table.get(key, ())]
        for fact in table.get("inferred", ()):
            if fact not in facts:
                problem = f"lists {fact!r}, which this profile does not set"
                self.reject_key("inferred", problem, suggest_choice(fact, facts))

    def _parse_service(self, table: dict[str, Any]) -> dict[str, Any]:
        self._check_types(table, _SERVICE_KEYS, "metadata.")
        for key, choices in (("protocol", PROTOCOLS), ("tokens", _TOKEN_MODES)):
            if key in table:
                table[key] = normalize_name(value := table[key])
                if table[key] not in choices:
                    self.reject_key(
                        f"metadata.{key}", f"is {value!r}", suggest_choice(value, choices)
                    )
        if not 0 < table.get("port", 80) < 1 << 16:
            self.reject_key("metadata.port", f"is {table['port']}", "use a port from 1 to 65535")
        if "hosts" in table:
            self._check_hosts(table["hosts"])
        self._parse_documents(table.get("documents", {}), "metadata.documents")
        return table

    def _parse_documents(self, table: dict[str, Any], title: str) -> dict[str, Any]:
        for path, document in table.items():
            key = f"{title}.{path}"
            if not path.startswith("/") or not (path.strip("/") or isinstance(document, str)):
                self.reject_key(key, "is not a URL path", 'write it like "/v1/instance"')
            if not isinstance(document, str | dict | list):
                self.reject_key(key, f"is {document!r}", "give text, or a table to serve as JSON")
        return table

    def _check_hosts(self, hosts: list[str]) -> None:
        first = try_parse_address(hosts[0]) if hosts else None
        usable = first and first.version == 4 and not (first.is_loopback or first.is_unspecified)
        if not usable or not all(re.fullmatch(r"[\w.:-]+", host, re.ASCII) for host in hosts):
            fix = (
                'give a non-loopback IPv4 address, then any names: ["169.254.169.254", "metadata"]'
            )
            self.reject_key("metadata.hosts", f"is {hosts!r}", fix)
