"""Applies the secret detection rules to file contents, and caches the results between runs."""

import os
import stat
from collections.abc import Callable

from pytest_sandbox.filesystem.signature import get_signature
from pytest_sandbox.workspace.cache import ContentCache

#: Takes an open file's descriptor and its size.
ContentRule = Callable[[int, int], bool]
_RULE_MODULES = (
    "private_keys",
    "credentials",
    "scripts",
    "names",
    "generated_directories",
    "scan",
    "ignored_modules",
)


class SecretScanCache(ContentCache):
    """The results for the files under `root`. `purpose` separates the users of one root."""

    def __init__(self, root: str, purpose: str) -> None:
        # Another version of the rules may give other results.
        statuses = (os.stat(f"{os.path.dirname(__file__)}/{name}.py") for name in _RULE_MODULES)
        super().__init__(purpose, root, *map(get_signature, statuses))

    def apply_rule(self, rule: ContentRule, path: str, status: os.stat_result) -> bool:
        """Return the result of `rule` for the file at `path`, whose `stat` is `status`."""
        key = rule.__name__, hash(get_signature(status))
        return bool(self.get_or_compute(key, [path], run_rule, rule, path))


def run_rule(rule: ContentRule, path: str) -> bool | None:
    """Return the result of `rule` for the file at `path`, or None if it cannot be opened."""
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode) or not status.st_size:
            return False
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return rule(descriptor, status.st_size)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, PermissionError):  # a sandbox cannot read it either
        return None
    except OSError:  # the content is unknown, so it counts as a match
        return True
