"""A `Sandbox` on a leased machine that is provisioned with the project."""

import contextlib
import functools
import os
import posixpath
import threading
from collections.abc import Mapping, Sequence

from pytest_sandbox.clock import monotonic
from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.protocol.codec import write_all
from pytest_sandbox.providers.cloud.lease import Lease
from pytest_sandbox.providers.cloud.pool import Pool
from pytest_sandbox.providers.protocol import Request, Sandbox
from pytest_sandbox.providers.transport.client import RemoteProcess, Spawner
from pytest_sandbox.providers.transport.mux import Mux
from pytest_sandbox.workspace.dependencies.import_server import ImportServer
from pytest_sandbox.workspace.provision import provision
from pytest_sandbox.workspace.upload.layout import Layout
from pytest_sandbox.workspace.upload.remote import Remote

_INNER_SANDBOX = "from pytest_sandbox.providers.cloud.inner_sandbox import main; main()"
# The default images give their user sudo, but no writable directory outside HOME.
_MAKE_DIRECTORIES = (
    'for d; do mkdir -p "$d" && [ -w "$d" ] || sudo -n install -d -o "$(id -u)" "$d"; done'
)


class CloudSandbox(Sandbox):
    """A sandbox on a rented machine."""

    orders_refusals = True

    def __init__(self, pool: Pool, lease: Lease, request: Request, hourly_rate: float) -> None:
        """The caller must call `provision_machine` next."""
        self._pool, self._lease, self._request = pool, lease, request
        self._settings = pool.client.settings
        self._rate, self._began = hourly_rate, lease.unbilled_since
        self._ended: float | None = None
        self._stop_lock = threading.Lock()
        self._store = f"{lease.directory}/store"
        self._spawner = lease.spawner
        #: The process that holds the native sandbox in the machine.
        self._inner: RemoteProcess | None = None
        self._import_server: ImportServer | None = None
        self._env: dict[str, str] = {}
        self._is_stopping = False
        self.mechanism = "machine" if self._settings.is_isolated else "pod"
        self.root = f"{lease.directory}/project/{os.path.basename(request.project.root)}"
        self._layout = Layout(request, self.root, cloud=True)

    def provision_machine(self) -> None:
        request, lease = self._request, self._lease
        named = (*request.policy.read, *request.project.named)
        outside = [
            self._layout.map_path(path) for path in named if not self._layout.is_in_project(path)
        ]
        if outside:
            self._make_directories([posixpath.dirname(path) for path in outside])
        variable, seconds = self._settings.setup_limit or ("", None)
        # A machine that is kept installs once, so only the others gain from a smaller venv.
        defers_packages = lease.is_single_run and request.policy.mirrors_packages
        began = monotonic()
        try:
            self.python, env = provision(
                lease.spawner.spawn,
                request,
                store=self._store,
                root=self.root,
                cloud=True,
                python=lease.python,
                path=lease.path,
                timeout=seconds,
                is_single_run=lease.is_single_run,
                address=lease.machine.address,
                defers_packages=defers_packages,
            )
        except Unavailable as error:
            if seconds and monotonic() - began >= seconds:
                raise SetupTimeoutError(error.reason, f"raise {variable}") from None
            raise
        if defers_packages:
            self._import_server = ImportServer(
                lease.spawner.spawn, lease.python, env["VIRTUAL_ENV"], request.progress
            )
        if refusal := self._start_inner(env, outside):
            self._use_machine_directly(refusal, env)

    def spawn(self, argv: Sequence[str], *, env: Mapping[str, str], cwd: str) -> RemoteProcess:
        if self._is_stopping:
            raise SandboxError("the sandbox has stopped")
        return self._spawner.spawn(argv, env={**self._env, **env}, cwd=cwd)

    def stop(self) -> None:
        with self._stop_lock:
            if self._is_stopping:
                return
            self._is_stopping = True
            if self._import_server:
                self._import_server.close()
            is_clean = False
            try:
                with contextlib.suppress(SandboxError):
                    is_clean = self._clean_up()
            finally:
                self._ended = self._lease.unbilled_since = monotonic()
                (self._pool.release_lease if is_clean else self._pool.discard_lease)(self._lease)

    def cost(self) -> float:
        return self._rate * ((self._ended or monotonic()) - self._began) / 3600

    def _make_directories(self, directories: list[str]) -> None:
        argv = ["sh", "-c", _MAKE_DIRECTORIES, "sh", *directories]
        process = self._lease.spawner.spawn(argv, env={}, cwd="/")
        with process.stdin, process.stdout, process.stderr:
            process.wait()  # on failure, the upload reports the cause

    def _start_inner(self, env: dict[str, str], outside: list[str]) -> str | None:
        """Start the native sandbox in the machine. Return the reason if that fails, else None."""
        machine = {name: env[name] for name in ("PATH", "VIRTUAL_ENV")}
        inner = self._lease.spawner.spawn(
            [self.python, "-I", "-c", _INNER_SANDBOX], env=machine, cwd="/"
        )
        mux = Mux(inner.stdout.read, functools.partial(write_all, inner.stdin))
        spawner = Spawner(
            mux, functools.partial(self._get_inner_exit_reason, inner), self._forward_refusal
        )
        policy = self._request.policy
        variables = {**self._request.env, **{k: v for k, v in env.items() if k not in machine}}
        imports = [
            path for path in variables.get("PYTHONPATH", "").split(":") if path.startswith("/")
        ]
        self._inner = inner
        mux.send_message(
            root=self.root,
            env=variables,
            read=[*outside, *(path for path in imports if not path.startswith(self.root))],
            network=policy.network,
            hosts=policy.hosts,
            gpu=policy.gpu,
            memory=policy.memory,
        )
        reply = spawner.receive_reply(self._settings.create_timeout)
        if "refusal" in reply:
            self._inner = None
            return str(reply["refusal"])
        self._spawner = spawner
        self.root = str(reply.get("root"))  # under Landlock, a copy at another path
        self.changes = str(reply["changes"]) if reply.get("changes") else None
        self.original = str(reply["original"]) if reply.get("original") else None
        self.private = tuple(map(str, reply.get("private", ())))
        self.mirror = str(reply.get("mirror", ""))
        self.mechanism += f" and {reply.get('mechanism')}"
        return None

    def _forward_refusal(self, message: dict[str, object]) -> bool:
        match message:
            case {"refused": str(host), "port": int(port)}:
                self._request.refused(host, port)
                return True
        return False

    def _use_machine_directly(self, refusal: str, env: dict[str, str]) -> None:
        """Use the machine itself as the sandbox, if the policy allows. It is deleted afterwards."""
        policy = self._request.policy
        if not self._settings.is_isolated:
            raise Unavailable(
                f"nothing in this {self._settings.title} sandbox can hold the policy ({refusal})",
                "use nodes and a runtime that allow Landlock or user namespaces",
            )
        requirements = {
            "limit memory": policy.memory,
            "limit where `network` leads": policy.network or policy.hosts,
            "close the network after the setup command": policy.setup,
        }
        for requirement in filter(requirements.get, requirements):
            raise Unavailable(
                f"this {self._settings.title} machine cannot {requirement} ({refusal})",
                "do without a setup command, `memory` and `network`, or use another provider",
            )
        directories = {
            "HOME": f"{self._lease.directory}/home",
            "TMPDIR": f"{self._lease.directory}/tmp",
        }
        self._make_directories(list(directories.values()))
        self._env = {**directories, **self._request.env, **env}
        self.mechanism += ", single use"

    def _get_inner_exit_reason(self, inner: RemoteProcess) -> str | None:
        with inner.stdin, inner.stdout, inner.stderr:
            if not inner.ended.wait(self._settings.stall_timeout):
                inner.kill()
            try:
                status = inner.wait()
            except SandboxError as error:
                return str(error)
            if self._is_stopping:
                return None
            last_line = (
                inner.stderr.read(1 << 16).decode(errors="replace").strip().rpartition("\n")[2]
            )
        return f"the {self._settings.title} sandbox {self._lease.machine.id} was lost: " + (
            self._pool.client.redact_key(last_line) or f"its supervisor ended with status {status}"
        )

    def _clean_up(self) -> bool:
        """Stop the inner sandbox. Return True if it left nothing in the machine."""
        if self._inner is None or self._spawner is self._lease.spawner:
            return False
        self._spawner.mux.send_message(shutdown=True)
        if not self._inner.ended.wait(self._settings.reconnect_timeout / 2) or self._inner.wait():
            return False
        if self._request.policy.read or self._request.project.named:  # these may be secrets
            lease, timeout = self._lease, self._settings.stall_timeout
            with Remote(
                lease.spawner.spawn, lease.python, lambda _: None, timeout=timeout
            ) as remote:
                remote.call_step("reset_paths", self._store, [])
        return True


class SetupTimeoutError(Unavailable):
    """Set-up timed out. Retrying on another machine would not help."""
