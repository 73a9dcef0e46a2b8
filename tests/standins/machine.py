"""A mock server's machines, and the commands that run in them."""

import asyncio
import functools
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BOOT = Path(__file__).with_name("boot.py")
REPOSITORY = Path(__file__).resolve().parents[2]
PYTHON = os.path.realpath(sys.base_prefix)


@functools.cache
def get_unsupported_reason():
    if sys.platform != "linux":
        return "the mock servers need Linux"
    try:
        MockMachine("probe").tear_down()
    except OSError as error:
        return f"the mock servers need user namespaces: {error}"
    return None


class MockMachine:
    def __init__(self, name, *, user="user", env=(), disk_bytes=None, confines=True):
        self.id = name
        self.state = "running"
        self.commands = {}
        self.started = self.changed = time.time()
        self._numbers = itertools.count(100)
        self._disk = tempfile.TemporaryDirectory(prefix="standin-", ignore_cleanup_errors=True)
        #: Its root directory, as the host sees it.
        self.disk = Path(self._disk.name)
        self.home = "/root" if user == "root" else f"/home/{user}"
        path = f"{PYTHON}/bin:/usr/local/bin:/usr/bin:/bin"
        spec = {
            "root": self._disk.name,
            "python": PYTHON,
            "hidden": list({str(REPOSITORY), os.path.realpath(sys.prefix)} - {PYTHON}),
            "uid": 0 if user == "root" else 1000,
            "env": {"HOME": self.home, "USER": user, "PATH": path, **dict(env)},
            "disk_bytes": disk_bytes,
            "confines": confines,
        }
        self._control, remote = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with remote:
            self._init_process = subprocess.Popen(
                [os.path.realpath(sys.executable), "-I", "-S", BOOT, json.dumps(spec)],
                stdin=remote,
                stderr=subprocess.PIPE,
                env={},
                start_new_session=True,
            )
        if not self._control.recv(16):
            stderr = self._init_process.stderr.read().decode()
            self.tear_down()
            raise OSError(stderr.strip().rpartition("\n")[2])

    async def run(self, argv):
        (stdin, to_stdin), *outputs = (os.pipe() for _ in range(4))
        remote = [stdin, *(write for _, write in outputs)]
        socket.send_fds(self._control, [json.dumps({"argv": argv}).encode()], remote)
        for descriptor in remote:
            os.close(descriptor)
        command = Command(next(self._numbers))
        await command.connect_pipes(to_stdin, *(read for read, _ in outputs))
        self.commands[command.pid] = command
        return command

    def send_signal(self, name):
        """Send the signal `name` to every process in the machine."""
        self._control.send(json.dumps({"signal": name}).encode())

    def enter_state(self, state):
        """Change state. "paused" suspends the processes; "stopped" and "error" kill them."""
        self.send_signal({"running": "SIGCONT", "paused": "SIGSTOP"}.get(state, "SIGKILL"))
        self.state, self.changed = state, time.time()
        if state == "running":
            self.started = self.changed
        if state == "stopped":
            self.commands.clear()

    def tear_down(self):
        self.state = "gone"
        self._control.close()
        with self._init_process:
            self._init_process.wait()
        self._disk.cleanup()


class Command:
    def __init__(self, pid):
        self.pid = pid
        self.status = None
        #: (stream, bytes). Each service decides whether a late reader gets earlier chunks.
        self.output = []
        self.changed = asyncio.Event()

    async def connect_pipes(self, stdin, *outputs):
        loop = asyncio.get_running_loop()
        self._stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, open(stdin, "wb", 0))  # noqa: SIM115
        self._task = loop.create_task(self._collect_output(*outputs))

    def write(self, data):
        if not self._stdin.is_closing():
            self._stdin.write(data)

    async def iter_output(self, start):
        """Yield (index, stream, bytes) from index `start` until the command exits."""
        while True:
            changed = self.changed
            if start < len(self.output):
                yield start, *self.output[start]
                start += 1
            elif self.status is not None:
                return
            else:
                await changed.wait()

    async def _collect_output(self, stdout, stderr, status):
        async def read_chunks(descriptor):
            reader = asyncio.StreamReader()
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader),
                open(descriptor, "rb", 0),  # noqa: SIM115
            )
            try:
                while chunk := await reader.read(32 << 10):
                    yield chunk
            finally:
                transport.close()

        async def record_stream(name, descriptor):
            async for chunk in read_chunks(descriptor):
                self.output.append((name, chunk))
                self._notify_readers()

        async def read_status():
            return int(b"".join([chunk async for chunk in read_chunks(status)]) or -9)

        try:
            jobs = (read_status(), record_stream("stdout", stdout), record_stream("stderr", stderr))
            self.status = (await asyncio.gather(*jobs))[0]
            self._notify_readers()
        finally:
            if not self._stdin.is_closing():
                self._stdin.abort()

    def _notify_readers(self):
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()
