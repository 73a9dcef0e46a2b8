"""A container, controlled through the supervisor process inside it."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.protocol.bundle import bundle_module
from pytest_sandbox.protocol.codec import FrameCodec
from pytest_sandbox.providers.docker.engine import (
    LABEL,
    Engine,
    EngineNotFoundError,
    build_engine_environment,
    is_local,
    translate_errors,
)
from pytest_sandbox.providers.docker.network import host as network
from pytest_sandbox.providers.docker.network.handover import Handover
from pytest_sandbox.providers.docker.volumes import Volume
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.providers.transport.client import RemoteProcess, Spawner
from pytest_sandbox.providers.transport.mux import Mux
from pytest_sandbox.threads import start_thread
from pytest_sandbox.workspace.upload.remote import PYTHON_FIX, build_bootstrap_command

_HERE = Path(__file__).parent
_ENGINE_CODEC = FrameCodec(">BxxxI")  # stream, length
_ENGINE_STDOUT = 1
_READY_TIMEOUT = 60
_HALT_TIMEOUT = 2
_REMOVAL_TIMEOUT = 10
_CLEANUP_TIMEOUT = 30
_NAME_LABEL = f"{LABEL}.name"
#: The name conflict messages of Docker, Podman 4 and Podman 5.
_NAME_CONFLICT_MESSAGES = ("in use", "already exists", "UNIQUE constraint")
_REMOVAL_THREAD_NAME = "pytest-sandbox: removing a container"


class CopyInUseError(Exception):
    """Another container is using the cached copy."""


class Container:
    """A running container. `config` is the engine's create body, without the common fields.

    With a `request`, the host relays the network traffic that its policy allows. `cached_copy` is a
    volume in `config` that only one container may use at a time. It is removed with the container,
    unless the supervisor confirms that the tests' changes were undone.

    `on_starting` is called just before the engine's slowest call. A CPU-bound thread that began
    earlier would hold the GIL during each of the short calls that precede it.
    """

    def __init__(
        self,
        engine: Engine,
        config: dict[str, Any],
        *,
        python: str,
        project: str,
        request: Request | None = None,
        cached_copy: Volume | None = None,
        on_starting: Callable[[], object] | None = None,
    ) -> None:
        self._on_starting = on_starting
        self.name = f"{LABEL}-{os.urandom(6).hex()}"
        #: The engine's identifier, which stays valid after `acquire_name`.
        self.id = self.name
        self._engine, self._request = engine, request
        self._cached_copy: Volume | None = None
        self._handover: Handover | None = None
        self._network: network.RelayedNetwork | None = None
        self._is_creating = self._started = self._stopped = False
        self._stop_lock = threading.Lock()
        self._stderr_tail = b""
        self._output = bytearray()
        self._socket: Any = None
        self._watchdog = _start_watchdog(engine, f"{_NAME_LABEL}={self.name}")
        try:
            self._start_container(config, python, project, cached_copy)
        except BaseException:
            self.stop()
            raise

    def send_command(self, method: str, *arguments: object) -> None:
        """Call `method` of the supervisor asynchronously. Commands run in order."""
        self._mux.send_message(call=method, arguments=arguments)

    def has_files(self, paths: list[str]) -> bool:
        self.send_command("check_files", paths)
        return self._spawner.receive_reply(_READY_TIMEOUT).get("found") is True

    def acquire_name(self, name: str) -> bool:
        """Rename the container to `name`, or return False if another container has that name.

        The name acts as an engine-wide lock that is released when its holder's run ends.
        """
        try:
            with translate_errors("rename a container"):
                self._engine.rename(self.id, name)
        except Unavailable as refusal:
            if not any(fragment in refusal.reason for fragment in _NAME_CONFLICT_MESSAGES):
                raise
            with contextlib.suppress(Unavailable), translate_errors("remove a stopped container"):
                holder = self._engine.inspect_container(name)
                # as after a power failure
                if holder["State"]["Status"] in ("exited", "dead"):
                    self._engine.remove_container(holder["Id"], v=True, force=True)
            return False
        return True

    def spawn(self, argv: Sequence[str], *, env: Mapping[str, str], cwd: str) -> RemoteProcess:
        if self._stopped:
            raise SandboxError("the sandbox has been stopped")
        return self._spawner.spawn(argv, env=env, cwd=cwd)

    def stop(self, *, wait: bool = True) -> None:
        """Kill every process. Without `wait`, removal continues in a thread joined at exit."""
        with self._stop_lock:
            if self._stopped:
                return
            self._stopped = True
            if not wait:
                self.send_command("kill_processes")
                with contextlib.suppress(SandboxError, RuntimeError):  # lost, or Python is exiting
                    self._spawner.receive_reply(_HALT_TIMEOUT)
                    threading.Thread(
                        target=self._remove_container,
                        args=[True],
                        name=_REMOVAL_THREAD_NAME,
                        daemon=False,
                    ).start()
                    return
            self._remove_container(has_halted=False)

    def _remove_container(self, has_halted: bool) -> None:
        is_clean = False
        if self._cached_copy and has_halted:
            with contextlib.suppress(SandboxError):
                is_clean = self._spawner.receive_reply(_CLEANUP_TIMEOUT).get("clean") is True
        self._close_connections()
        if not (self._started and self._await_auto_removal()):
            # The engine may be gone, and with it the container.
            with contextlib.suppress(Unavailable), translate_errors("remove the container"):
                self._engine.remove_container(self.id, v=True, force=True)
        if self._cached_copy and not is_clean:
            self._cached_copy.try_remove()
        # after Ctrl-C during creation, the container may still appear
        if not self._is_creating:
            self._watchdog.kill()
            self._watchdog.communicate()

    def _await_auto_removal(self) -> bool:
        try:
            with translate_errors("wait for the container"):
                self._engine.wait(self.id, timeout=_REMOVAL_TIMEOUT, condition="removed")
        except Unavailable as error:
            return isinstance(error, EngineNotFoundError)
        return True

    def _start_container(
        self, config: dict[str, Any], python: str, project: str, cached_copy: Volume | None
    ) -> None:
        source = bundle_module("providers.docker.supervisor")
        body = {
            **config,
            **dict.fromkeys(["OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout"], True),
            "Entrypoint": build_bootstrap_command(python, source),
            "User": "0:0",
            "Healthcheck": {"Test": ["NONE"]},
            "Labels": {LABEL: "container", f"{LABEL}.project": project, _NAME_LABEL: self.name},
            "HostConfig": {
                **config["HostConfig"],
                "AutoRemove": True,
                "Init": False,
                "LogConfig": {"Type": "none"},  # or the engine would log all traffic
            },
        }
        with translate_errors("create the container"), self._track_creation():
            created = self._create_container(body)
            self.id = created["Id"]
            self.warnings: list[str] = created.get("Warnings") or []
        if cached_copy and not self.acquire_name(cached_copy.name):
            raise CopyInUseError
        self._cached_copy = cached_copy
        with translate_errors("attach to the container"):
            streams = dict.fromkeys(["stdin", "stdout", "stderr", "stream"], 1)
            # Podman would otherwise look for its detach keys in our data.
            self._attached = self._engine.attach_socket(self.id, {**streams, "detachKeys": ""})
        # gevent's sockets also have a `_sock`, but that one is non-blocking.
        is_socket = hasattr(self._attached, "recv")
        self._socket = self._attached if is_socket else self._attached._sock
        self._mux = Mux(self._read_stdout, self._socket.sendall)
        start_thread(self._send_source, source)  # so that it is buffered when Python starts
        if self._on_starting:
            self._on_starting()
        with translate_errors("start the container"):
            self._engine.start(self.id)
        self._started = True
        if self._request:
            self._network = network.RelayedNetwork(self._mux, self._request, self._handover)
            self._spawner = Spawner(self._mux, self._get_loss_reason, self._network.handle_message)
        else:
            self._spawner = Spawner(self._mux, self._get_loss_reason)
        try:
            self._spawner.receive_reply(_READY_TIMEOUT)
        except SandboxError:
            cause = (
                self._get_exit_cause()
                if self._spawner.ended.is_set()
                else "its Python does not answer"
            )
            raise Unavailable(f"the image cannot be used: {cause}", PYTHON_FIX) from None
        if self._network:
            self._network.open_network()

    @contextlib.contextmanager
    def _track_creation(self) -> Iterator[None]:
        self._is_creating = True
        try:
            yield
        except Exception:
            self._is_creating = False
            raise
        self._is_creating = False
        with contextlib.suppress(BrokenPipeError):
            cast(IO[bytes], self._watchdog.stdin).write(b"\0")

    def _create_container(self, body: dict[str, Any]) -> Any:
        policy = self._request and self._request.policy
        is_same_host = sys.platform == "linux" and is_local(self._engine)
        if policy and (policy.network or policy.hosts) and is_same_host:
            self._handover = Handover()
            config = body["HostConfig"]
            config = {**config, "Mounts": [*config["Mounts"], self._handover.mount]}
            with (
                contextlib.suppress(Unavailable),
                translate_errors("share a directory, on another disk"),
            ):
                return self._engine.create_container_from_config(
                    {**body, "HostConfig": config}, self.name
                )
        return self._engine.create_container_from_config(body, self.name)

    def _send_source(self, source: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(source)

    def _close_connections(self) -> None:
        if self._network:
            self._network.stop()
        if self._handover:
            self._handover.close()
        if self._socket is not None:
            with contextlib.suppress(OSError, AttributeError):
                self._socket.shutdown(socket.SHUT_RDWR)
            for part in (getattr(self._attached, "_response", None), self._socket):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    part.close()  # type: ignore[union-attr]

    def _get_loss_reason(self) -> str | None:
        return None if self._stopped else f"the container was lost: {self._get_exit_cause()}"

    def _get_exit_cause(self) -> str:
        stderr = self._stderr_tail.decode(errors="replace").strip()
        return stderr or "it was killed or ran out of memory, or the engine stopped"

    def _read_stdout(self, count: int) -> bytes:
        """Read `count` bytes of the supervisor's stdout, demultiplexing it from stderr."""
        with contextlib.suppress(EOFError, OSError):
            while len(self._output) < count:
                (stream,), payload = _ENGINE_CODEC.read_frame(self._socket.recv)
                if stream == _ENGINE_STDOUT:
                    self._output += payload
                else:
                    self._stderr_tail = (self._stderr_tail + payload)[-2000:]
        data = bytes(self._output[:count])
        del self._output[:count]
        return data


def start_container(engine: Engine, config: dict[str, Any], **options: Any) -> Container:
    """Start a container, retrying without no-new-privileges, which Snap's Docker rejects.

    The supervisor sets that flag itself in any case.
    """
    try:
        return Container(engine, config, **options)
    except Unavailable as refusal:
        if "operation not permitted" not in refusal.reason:
            raise
    fallback_config = config | {"HostConfig": config["HostConfig"] | {"SecurityOpt": []}}
    return Container(engine, fallback_config, **options)


def await_removals() -> None:
    for thread in threading.enumerate():
        if thread.name == _REMOVAL_THREAD_NAME:
            thread.join()


def _start_watchdog(engine: Engine, label: str) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-I", "-S", _HERE / "watchdog.py", str(os.getpid()), label],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=build_engine_environment(engine),
        start_new_session=True,
    )
