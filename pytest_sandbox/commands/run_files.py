"""File handling for `pytest-sandbox run`: the venv, pytest's cache and the report."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence

from pytest_sandbox.errors import InvalidValueError, SandboxError
from pytest_sandbox.paths import is_within, iter_ancestors
from pytest_sandbox.runner.node.command import CommandNode
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.workspace.download.receiver import Destination, create_self_ignoring, is_data
from pytest_sandbox.workspace.interpreter import is_venv


def find_venv(root: str) -> str:
    """Return the active virtual environment, or else the project's `.venv`, or else ""."""
    if is_venv(active := os.environ.get("VIRTUAL_ENV") or os.devnull):
        return os.path.abspath(active)
    candidates = (
        os.path.join(directory, ".venv") for directory in iter_ancestors(os.getcwd(), root)
    )
    return next((path for path in candidates if is_venv(path) and not os.path.islink(path)), "")


def refuse_links(flag: str, paths: Sequence[str], root: str) -> None:
    """Reject `paths` that traverse a symlink in the project, which could redirect `flag`."""
    for path in paths:
        real = os.path.realpath(path)
        links = (parent for parent in iter_ancestors(path) if os.path.islink(parent))
        if real not in paths and any(
            is_within(os.path.realpath(os.path.dirname(link)), root) for link in links
        ):
            raise InvalidValueError(
                f"{flag}={os.path.relpath(path)} leads through a link in the project to {real!r}. "
                "Remove the link, or if you mean that path, name it."
            )


def keep_pytest_cache(session: SandboxSession[CommandNode], command: Sequence[str]) -> None:
    """Download .pytest_cache from each possible rootdir, since the real one is not known."""
    root = session.paths.host_root
    named = (os.path.realpath(arg.partition("::")[0]) for arg in command[1:])
    starts = (path for path in (os.getcwd(), *named) if os.path.exists(path))
    directories = {
        path for start in starts for path in iter_ancestors(start, root) if os.path.isdir(path)
    }
    for index, directory in enumerate(sorted(directories)):
        if not os.path.islink(cache := os.path.join(directory, ".pytest_cache")):
            session.transfer.add_download(
                f"cache {index}",
                session.paths.to_sandbox(cache),
                Destination(cache, _is_cached_data, create_self_ignoring),
                seed="nothing" if session.sandbox_key.traits.is_local else "contents",
            )


def find_written_venvs(written: Iterable[str]) -> list[str]:
    """Return the virtual environments that contain any of the cwd-relative paths `written`."""
    directories = {os.path.dirname(os.path.abspath(path)) for path in written}
    parents = {parent for directory in directories for parent in iter_ancestors(directory)}
    return sorted(os.path.relpath(path) for path in parents if is_venv(path))


def write_report(path: str, report: Mapping[str, object], root: str) -> None:
    refuse_links("--report", [path], root)  # write-back may have created a symlink
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="ascii") as file:
            print(json.dumps(report, indent=2), file=file)
    except OSError as error:
        raise SandboxError(f"cannot write the report to {path}: {error.strerror}") from None


def _is_cached_data(name: str) -> bool:
    return name[:2] in ("v/", "d/") and is_data(name)
