"""Runs `python -m pytest` in a fork of an interpreter that has already imported pytest.

The import is most of a short run's CPU time. No module of pytest-sandbox is preloaded. This file
is also the server's script, so it imports only the standard library.
"""

import contextlib
import gc
import importlib
import io
import marshal
import os
import runpy
import selectors
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import time

PYTEST_COMMAND = [sys.executable, "-m", "pytest"]
#: Variables that may differ from the server's, because they are read after the fork.
LATE_VARIABLES = {"DOCKER_HOST", "PYTEST_DEBUG_TEMPROOT", "PYTEST_SANDBOX_NATIVE"}
MAX_MESSAGE_BYTES = 1 << 20


class PreloadedPytest:
    """The client. Its server starts at the first run, with the environment `env`."""

    def __init__(self, env):
        self._env = env
        self._server = None

    def can_run(self, command, env):
        """A fork keeps the server's flags and /proc/self/environ, so `env` must match."""
        changed_names = {name for name, _ in env.items() ^ self._env.items()}
        is_pytest = command[:3] == PYTEST_COMMAND
        return sys.platform == "linux" and is_pytest and changed_names <= LATE_VARIABLES

    def run(self, command, cwd, env, input, timeout):
        """Like `subprocess.run` with captured text."""
        if not self._server:
            self._start_server()
        (stdin, stdin_writer), stdout, stderr = (os.pipe() for _ in range(3))
        child_fds = [stdin, stdout[1], stderr[1]]
        try:
            with open(stdin_writer, "w") as writer:
                writer.write(input)
            self._socket.settimeout(timeout)
            request = ([*map(os.fspath, command[3:])], os.fspath(cwd), env)
            socket.send_fds(self._socket, [marshal.dumps(request)], child_fds)
            while child_fds:
                os.close(child_fds.pop())
            child_pid = self._receive_integer()
            try:
                outputs = read_to_end([stdout[0], stderr[0]], timeout)
                return subprocess.CompletedProcess(command, self._receive_integer(), *outputs)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child_pid, signal.SIGKILL)
                raise
        except BaseException:
            self.close()  # its reply would be taken for the next run's
            raise
        finally:
            for fd in (*child_fds, stdout[0], stderr[0]):
                os.close(fd)

    def close(self):
        if self._server:
            self._socket.close()
            with self._server:
                self._server.kill()
            self._server = None

    def _start_server(self):
        self._socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            # Its standard streams are pipes, as they are in each run.
            self._server = subprocess.Popen(
                [sys.executable, __file__, str(server_socket.fileno())],
                env=self._env,
                pass_fds=[server_socket.fileno()],
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            )

    def _receive_integer(self):
        message = self._socket.recv(32)
        assert message, f"the server exited:\n{self._server.communicate(timeout=10)[1].decode()}"
        return int(message)


def read_to_end(fds, timeout):
    """Return the text of each pipe in `fds`, decoded as `subprocess.run` would decode it."""
    deadline = time.monotonic() + timeout
    buffers = {fd: io.BytesIO() for fd in fds}
    with selectors.DefaultSelector() as selector:
        for fd in fds:
            selector.register(fd, selectors.EVENT_READ)
        while selector.get_map():
            if time.monotonic() > deadline:
                outputs = [buffer.getvalue() for buffer in buffers.values()]
                raise TimeoutError(f"pytest's output has not ended after {timeout} s: {outputs}")
            for key, _ in selector.select(1):
                if not buffers[key.fd].write(os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fd)
    for buffer in buffers.values():
        buffer.seek(0)
    return [io.TextIOWrapper(buffers[fd], errors="backslashreplace").read() for fd in fds]


def serve_requests(client):
    """Fork for each request from the socket `client`. Returns the request, in the child only."""
    while True:
        message, fds, *_ = socket.recv_fds(client, MAX_MESSAGE_BYTES, 3)
        if not message:
            sys.exit()
        if child_pid := os.fork():
            for fd in fds:
                os.close(fd)
            client.send(b"%d" % child_pid)
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
            continue
        client.close()
        for standard_fd, fd in enumerate(fds):
            os.dup2(fd, standard_fd)
            os.close(fd)
        return marshal.loads(message)


def main():
    for name in importlib.import_module("_pytest.config").default_plugins:
        importlib.import_module(f"_pytest.{name}")
    importlib.import_module("pytest")
    gc.freeze()  # otherwise each child's collections would copy every page
    arguments, cwd, env = serve_requests(socket.socket(fileno=int(sys.argv[1])))
    os.chdir(cwd)
    for name in LATE_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(env)
    sys.argv[:], sys.orig_argv = ["-m", *arguments], [*PYTEST_COMMAND, *arguments]
    # Repeat what the interpreter does for `-m`: run the plugin's .pth file, then set sys.path[0].
    del sys.path[0]
    site.addpackage(sysconfig.get_path("purelib"), "pytest_sandbox.pth", set())
    sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    runpy._run_module_as_main("pytest")


if __name__ == "__main__":
    main()
