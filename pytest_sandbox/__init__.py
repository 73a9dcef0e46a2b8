"""Run tests in a sandbox, and detect or simulate the provider that a process runs on.

PYTEST_DONT_REWRITE
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would triple the cost of `import pytest_sandbox`
if TYPE_CHECKING:
    from collections.abc import Sequence

    from pytest_sandbox.detection import Detection as Detection
    from pytest_sandbox.detection import detect as detect
    from pytest_sandbox.detection import detect_async as detect_async
    from pytest_sandbox.errors import NoProviderError as NoProviderError
    from pytest_sandbox.errors import SandboxError as SandboxError
    from pytest_sandbox.errors import Unavailable as Unavailable
    from pytest_sandbox.routing.hints import Hints as Hints
    from pytest_sandbox.routing.selection import Choice as Choice
    from pytest_sandbox.routing.selection import select_provider as select_provider
    from pytest_sandbox.routing.traits import Traits as Traits
    from pytest_sandbox.simulation import simulate as simulate

_EXPORT_MODULES = {
    "Choice": "routing.selection",
    "Detection": "detection",
    "Hints": "routing.hints",
    "NoProviderError": "errors",
    "SandboxError": "errors",
    "Traits": "routing.traits",
    "Unavailable": "errors",
    "detect": "detection",
    "detect_async": "detection",
    "select_provider": "routing.selection",
    "simulate": "simulation",
}
__all__ = list(_EXPORT_MODULES)


class _NoRewriteFinder:
    """Import this package's modules without pytest's assertion rewriting.

    They do not need it, and with bytecode caching off it doubles the startup time of a run.
    """

    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None", target: object = None) -> object:
        if not name.startswith("pytest_sandbox.") or ".conformance" in name:
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, path)


def skip_assertion_rewriting() -> None:
    """Insert `_NoRewriteFinder` before pytest's import hook in `sys.meta_path`."""
    others = (finder for finder in sys.meta_path if id(finder) != id(_NoRewriteFinder))
    sys.meta_path[:] = [_NoRewriteFinder, *others]  # type: ignore[list-item]


def remove_rewritten_bytecode(module_path: str) -> None:
    """Delete pytest's .pyc files next to `module_path`, which an uninstall would leave behind."""
    cache = os.path.join(os.path.dirname(module_path), "__pycache__")
    try:
        for name in os.listdir(cache):
            if "-pytest-" in name and name.endswith(".pyc"):
                os.unlink(os.path.join(cache, name))
    except OSError:  # no cache, or another pytest deleted the file first
        pass


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{_EXPORT_MODULES[name]}"
    __import__(module)
    return getattr(sys.modules[module], name)
