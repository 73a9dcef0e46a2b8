"""Downloads from a worker the state that pytest and common plugins persist between runs."""

import argparse
import os
import re
import shutil
import tempfile
from contextlib import suppress
from typing import Any

import pytest

from pytest_sandbox.compat import coverage_py, pytest_private
from pytest_sandbox.filesystem.scratch import ScratchDirectory, generate_scratch_path
from pytest_sandbox.paths import is_within
from pytest_sandbox.runner.node.session import SandboxSession
from pytest_sandbox.runner.node.transfer import list_small_files
from pytest_sandbox.workspace.download.receiver import Destination, create_self_ignoring, is_data
from pytest_sandbox.workspace.pathmap import PathMap

#: Labels of the transfer. Each is also the name of a path in the agent's scratch directory.
COVERAGE, LOG, CACHE = "coverage", "log", "cache"
#: Cache keys written by the host, which sees every worker's results and every crash.
_HOST_CACHE_KEYS = {"v/cache/lastfailed", "v/cache/stepwise", "v/sandbox/durations"}
_EXAMPLE = re.compile(r"[0-9a-f]+/[0-9a-f]+")


class PersistentState:
    """pytest's cache, the Hypothesis database, coverage data and the log file."""

    def __init__(self, config: pytest.Config, flags: argparse.Namespace) -> None:
        self._config = config
        self._is_measured = coverage_py.is_measuring(flags)
        self._log_file = None
        if config.pluginmanager.has_plugin("logging"):
            self._log_file = flags.log_file or config.getini("log_file") or None
        self._staging_directory: ScratchDirectory | None = None

    def register_downloads(self, session: SandboxSession[Any], *, is_primary: bool) -> None:
        config, transfer, paths = self._config, session.transfer, session.paths
        traits, root = session.sandbox_key.traits, paths.host_root
        transfer.on_arrival = lambda label, path: self._merge_file(label, path, paths)
        if self._is_measured:
            transfer.add_download(COVERAGE, COVERAGE, self._make_staging_destination())
        if self._log_file:
            transfer.add_download(LOG, LOG, self._make_staging_destination())
        if not traits.confines:
            return
        if directory := pytest_private.get_cache_directory(config):
            directory = os.path.realpath(directory)
            excluded = _HOST_CACHE_KEYS if is_primary else {*_HOST_CACHE_KEYS, "v/cache/nodeids"}
            destination = Destination(
                directory,
                lambda name: name[:2] in ("v/", "d/") and name not in excluded and is_data(name),
                lambda root_directory: pytest_private.create_cache_directory(config),
            )
            is_visible = is_within(directory, root) and traits.is_local
            transfer.add_download(
                CACHE, paths.to_sandbox(directory) if is_visible else CACHE, destination
            )
            # `cache_dir` may name a directory that holds other files too, such as /tmp.
            for name in () if is_visible else ("v", "d"):
                transfer.add_seeds(CACHE, list_small_files(os.path.join(directory, name)))
        database = os.path.join(os.path.realpath(config.invocation_params.dir), ".hypothesis")
        if is_within(database, root):
            examples = os.path.join(database, "examples")
            destination = Destination(
                examples,
                lambda name: bool(_EXAMPLE.fullmatch(name)),
                lambda root_directory: create_self_ignoring(database),
            )
            transfer.add_download(
                "hypothesis",
                paths.to_sandbox(examples),
                destination,
                "nothing" if traits.is_local else "contents",
            )

    def _merge_file(self, label: str, path: str, paths: PathMap) -> None:
        if label == COVERAGE:
            coverage_py.merge_data(path, paths.to_host)
        elif label == LOG and self._log_file and os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as source:
                shutil.copyfileobj(source, pytest_private.get_log_file(self._config))

    def close(self) -> None:
        if self._staging_directory:
            with suppress(OSError):
                self._staging_directory.remove()

    def _make_staging_destination(self) -> Destination:
        """Return a destination that is created lazily, so a killed run leaves no directory."""
        self._staging_directory = staging = self._staging_directory or ScratchDirectory(
            generate_scratch_path(os.path.realpath(tempfile.gettempdir()))
        )
        root_directory = os.path.join(staging.path, os.urandom(4).hex())
        return Destination(root_directory, bool, lambda root: staging.create())
