"""The lifecycle of one in-process simulation: applying its patches and undoing them."""

import os
from collections.abc import Callable

import httpx
import pytest
import respx
from pyfakefs.fake_filesystem import FakeFilesystem

from pytest_sandbox import detection
from pytest_sandbox.errors import SandboxError
from pytest_sandbox.simulation import markers, stub_modules
from pytest_sandbox.simulation.environment import SimulatedEnvironment, get_working_directory
from pytest_sandbox.simulation.in_process import files, identity, native_clients, pyfakefs_fixture
from pytest_sandbox.simulation.in_process.patches import Patches
from pytest_sandbox.simulation.in_process.router import Dispatcher
from pytest_sandbox.simulation.in_process.sockets import Sockets
from pytest_sandbox.simulation.in_process.subprocesses import ADVICE, Subprocesses
from pytest_sandbox.simulation.metadata.server import Server


class Simulation:
    """An in-process simulation, as returned by `fake_provider()` and `simulate()`."""

    def __init__(self, environment: SimulatedEnvironment) -> None:
        #: The profile's name, such as "aws-xen". Those of several layers are joined by "+".
        self.name = environment.name
        #: The expected detection result, or "unknown".
        self.provider = environment.provider
        #: For a lookalike, the provider that it could be taken for.
        self.resembles = environment.resembles
        self._environment = environment
        self._patches = Patches()
        self._server = Server()
        self._sockets = Sockets(environment, self._server)
        #: The (host, port) of each refused connection. For a failed name lookup, port is None.
        self.refused = self._sockets.refused
        self._dispatcher = Dispatcher(self._sockets, self._server.closed)
        self._subprocesses = Subprocesses(
            self._sockets, self._server, self._dispatcher.make_responder
        )
        self._files: Callable[[], FakeFilesystem] | None = None

    @property
    def fs(self) -> FakeFilesystem:
        """The pyfakefs filesystem that holds the simulated files."""
        if self._files is None:
            raise SandboxError("the simulation has not started. Fix: use `with simulate(...)`.")
        return self._files()

    @property
    def router(self) -> respx.Router:
        """A respx router. Its routes come before the simulated service."""
        with pyfakefs_fixture.use_real_filesystem():
            self._dispatcher.patch_httpx()
        return self._dispatcher.router

    @property
    def requests(self) -> list[httpx.Request]:
        """The HTTP requests that services and routes have received so far."""
        return [call.request for call in list(self._dispatcher.router.calls)]

    def start(self, monkeypatch: pytest.MonkeyPatch | None = None) -> "Simulation":
        """Start simulating. If `monkeypatch` is given, it sets and later restores the variables."""
        if self._files:
            raise SandboxError("a simulation runs only once. Fix: call simulate() again.")
        try:
            self._apply_patches(
                monkeypatch or self._patches.enter_context(pytest.MonkeyPatch.context())
            )
        except BaseException:
            self.stop()
            raise
        return self

    def attach_subprocess_note(self, item: pytest.Item) -> None:
        """Add a note about subprocess limitations to the report of `item` if it starts one."""
        note = f"A subprocess sees the real machine's files and host names. {ADVICE}"
        self._subprocesses.on_first_spawn = lambda: item.add_report_section(
            "call", "simulation", note
        )

    def stop(self) -> None:
        self._patches.close()

    def __enter__(self) -> "Simulation":
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Simulation {self.name!r}>"

    def _apply_patches(self, monkeypatch: pytest.MonkeyPatch) -> None:
        patches, environment = self._patches, identity.adapt_to_platform(self._environment)
        patches.mark_innermost()
        patches.set_attribute(detection, "cache", {})
        patches.set_attribute(markers, "are_removed", True)
        real_home = os.path.expanduser("~")
        for name in list(os.environ):
            if markers.is_marker_variable(name) or name in environment.unset:
                monkeypatch.delenv(name)
        for name, value in environment.env.items():
            monkeypatch.setenv(name, value)

        patcher = pyfakefs_fixture.get_active_patcher()
        cwd = patcher.fs.cwd if patcher else get_working_directory()
        resolved = environment.resolve_paths(environment.env.get("HOME", real_home), cwd)
        resolved.hidden.extend(
            real_home + path[1:] for path in environment.hidden if path[:2] == "~/"
        )
        with pyfakefs_fixture.use_real_filesystem():
            self._dispatcher.register_with_respx(patches)
            self._sockets.install_patches(patches, self._dispatcher.make_responder)
            patches.callback(self._server.close)
            self._subprocesses.install_patches(patches)
            native_clients.patch_clients(self._sockets, self._subprocesses, patches)
            identity.patch_identity(resolved, patches)
            patches.callback(stub_modules.install_stubs(environment.modules))
            files.redirect_certificates(resolved, patches)
            if patcher:
                fs = files.populate_filesystem(patcher.fs, resolved, patches)
                self._files = lambda: fs
            else:
                self._files = files.install_overlay(resolved, patches)
