"""Translates paths between the host's project and a sandbox's copy of it."""

import json
import os
import re
from collections.abc import Callable

from pytest_sandbox.paths import is_within

#: Matches what may precede a path in text or JSON: a non-name character, or an escape sequence.
_BEFORE_PATH = r"(^|[^\w.-]|\\[nrt]|\[[\d;]*m|\W-[IL])\Z"


class PathMap:
    """The project's root on the host and in one sandbox. They are often the same."""

    def __init__(self, host_root: str, sandbox_root: str, mirror: str = "") -> None:
        """`mirror` is the value of `Sandbox.mirror`."""
        self.host_root = host_root
        self.sandbox_root = sandbox_root
        self.mirror = mirror

    @property
    def root_prefix(self) -> str:
        """The prefix that turns `host_root` into `sandbox_root`, or "" if there is none."""
        is_moved = self.sandbox_root.endswith(self.host_root)
        return self.sandbox_root.removesuffix(self.host_root) if is_moved else ""

    @property
    def preserves_parents(self) -> bool:
        """True if `..` from the copy leads to the sandbox's view of the project's siblings."""
        return self.sandbox_root.endswith(self.host_root)

    def to_sandbox(self, path: str) -> str:
        """Translate a host path, or an option such as --flag=PATH, for the sandbox."""
        if self.sandbox_root == self.host_root:
            return path
        option, equals, value = path.partition("=") if path.startswith("-") else ("", "", path)
        mapped = self.map_project_path(os.path.realpath(value)) if os.path.isabs(value) else None
        return option + equals + mapped if mapped else path

    def map_project_path(self, path: str) -> str | None:
        """Return the sandbox's path for the normalized host `path`; None outside the project."""
        if not is_within(path, self.host_root):
            return None
        return self.sandbox_root + path.removeprefix(self.host_root).replace(os.sep, "/")

    def to_mirror(self, path: str) -> str:
        """Translate a readable host path to a sandbox path whose parents can be listed."""
        if not self.mirror or self.to_sandbox(path) != path:
            return self.to_sandbox(path)
        # A remote machine stores its copy under the unresolved path.
        return self.mirror + (os.path.realpath(path) if self.preserves_parents else path)

    def to_host(self, text: str) -> str:
        """Replace every sandbox project path in `text` with the host path."""
        return self._translate_paths(text, str)

    def to_host_json(self, text: str) -> str:
        """Like `to_host`, for JSON-encoded `text`."""
        return self._translate_paths(text, lambda path: json.dumps(path)[1:-1])

    def _translate_paths(self, text: str, encode: Callable[[str], str]) -> str:
        text = _replace_root(text, encode(self.sandbox_root), encode(self.host_root))
        return text.replace(encode(f"{self.mirror}/"), "/") if self.mirror else text


def _replace_root(text: str, old: str, new: str) -> str:
    def replace_match(match: re.Match[str]) -> str:
        before = text[max(0, match.start() - 20) : match.start()]
        return new if re.search(_BEFORE_PATH, before) else old

    return text if old == new else re.sub(rf"{re.escape(old)}(?![\w-]|\.\w)", replace_match, text)
