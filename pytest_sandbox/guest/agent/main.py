"""The supervisor process in a sandbox, connected to the host by stdin and stdout.

It runs no project code. It supervises one child at a time, a pytest worker or a user's command, and
implements crash reports, timeouts, terminals and file downloads for every provider.
"""

import contextlib
import os
import select
import signal
import sys

from pytest_sandbox.clock import monotonic
from pytest_sandbox.confined import mark_as_confined
from pytest_sandbox.filesystem.scratch import ScratchDirectory, generate_scratch_path
from pytest_sandbox.guest import postmortem
from pytest_sandbox.guest.agent.child import WorkerProcess, exec_command
from pytest_sandbox.guest.agent.files import Files
from pytest_sandbox.guest.monitor import client, processes
from pytest_sandbox.guest.monitor.server import Monitor
from pytest_sandbox.kernel import forks
from pytest_sandbox.protocol import framing, to_guest
from pytest_sandbox.protocol.to_host import CommandLookups, Finished, FromAgent

_HOST_IN, _HOST_OUT = 0, 1
#: How long reports are batched unless the worker requests a flush. Waking the host for each report
#: slows the worker.
_BATCH_SECONDS = 0.02
#: A worker's first reports are not batched. If a test kills the agent, batched reports are lost and
#: an earlier test is blamed; in the next sandbox, the real cause then runs unbatched.
_UNBATCHED_READS = 200
_SMALL_READ_BYTES = 1 << 16
_DUMP_SECONDS = 0.5
#: The polling interval for a test's deadline, since a test may start without any message.
_POLL_SECONDS = 0.1
#: The child's output is not read while this many bytes are queued for the host.
_MAX_QUEUED_BYTES = 4 * framing.MAX_FRAME


class Agent:
    """A select loop between the host's streams and the child's."""

    def __init__(self) -> None:
        self.child: WorkerProcess | None = None
        self.command: list[str] | None = None
        self.scratch = _choose_scratch_directory()
        self._scratch_directory = ScratchDirectory(self.scratch)
        if "PYTEST_SANDBOX" not in os.environ:  # unconfined, so no provider removes it
            self._scratch_directory.create(os.getcwd())
        self.monitor = Monitor(self._send_to_host)
        self._files: Files | None = None
        self._file_plan: to_guest.FilePlan | None = None
        self._frames = framing.FrameReader()
        self._messages = framing.MessageReader(to_guest.ToAgent)
        self._to_host = bytearray()
        self._to_worker = bytearray()
        self._to_stdin = bytearray()
        self._stdin_ended = False
        self._finishing = False
        self._readable: set[int] = set()
        self._wakeup = forks.create_sigchld_pipe()
        os.set_blocking(_HOST_OUT, False)

    def serve_until_fork(self) -> WorkerProcess:
        """Run the loop. Returns only in a new child, whose stack then has no agent frames."""
        try:
            while not self._run_once():
                if self._finishing and not self.child:
                    self._send_files()
                    raise EOFError
        except (EOFError, BrokenPipeError, ConnectionResetError):
            if self.child:
                self.child.send_signal(signal.SIGKILL)
            with contextlib.suppress(OSError):
                self._scratch_directory.remove()
            os._exit(0)
        assert self.child
        return self.child

    def _run_once(self) -> bool:
        child = self.child
        queues = {_HOST_OUT: self._to_host, self.monitor.reply_fd: self.monitor.replies}
        if child:
            queues |= {child.commands: self._to_worker, child.stdin: self._to_stdin}
        sources = {
            self._wakeup,
            *(self._readable if len(self._to_host) < _MAX_QUEUED_BYTES else ()),
        }
        if len(self._to_stdin) < _MAX_QUEUED_BYTES or self.command is None:
            sources.add(_HOST_IN)
        timeout = min(_POLL_SECONDS, self._enforce_timeout(child)) if child else None
        ready, writable, _ = select.select(
            sources, [fd for fd in queues if queues[fd]], [], timeout
        )
        if (
            child
            and timeout
            and len(self._to_host) >= _MAX_QUEUED_BYTES
            and not (ready or writable)
        ):
            child.extension += timeout  # the child is blocked because the host is not reading
        relayed = self._relay_output(child, ready) if child else 0
        if self.monitor.request_fd in ready:
            self.monitor.serve_requests()
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
            self._reap_child()
        if _HOST_IN in ready and self._process_host_input():
            return True
        self._flush_queues()
        if (
            child is self.child
            and child
            and ready == [child.channel]
            and relayed < _SMALL_READ_BYTES
        ):
            child.small_read_count += 1
            if child.small_read_count > _UNBATCHED_READS:
                select.select(sources - {child.channel}, [], [], _BATCH_SECONDS)
        return False

    def _enforce_timeout(self, child: WorkerProcess) -> float:
        """Kill `child` if its deadline has passed. Return the seconds until the next check.

        The host cannot enforce this while it runs a host test.
        """
        if (deadline := child.status.read_deadline()) != child.deadline:
            child.deadline, child.extension = deadline, 0
        if (remaining := deadline + child.extension - monotonic()) > 0:
            return remaining
        child.timed_out = True
        # the worker dumps its stacks, then terminates
        child.send_signal(postmortem.DUMP_SIGNAL)
        select.select([self._wakeup], [], [], _DUMP_SECONDS)
        child.send_signal(signal.SIGKILL)
        return _POLL_SECONDS

    def _relay_output(self, child: WorkerProcess, ready: list[int]) -> int:
        """Queue the child's messages and output for the host. Return the byte count.

        The worker sends no message while output is unread, so reading the channel first preserves
        the order in which both were written.
        """
        outputs = [(fd, kind) for fd, kind in child.outputs.items() if fd in ready]
        relayed = 0
        if child.flush_pipe in ready and not os.read(child.flush_pipe, 4096):
            self._readable.discard(child.flush_pipe)
        for fd, kind in [(child.channel, framing.WORKER), *outputs]:
            try:
                data = os.read(fd, framing.MAX_FRAME)
            except BlockingIOError:
                continue
            except OSError:  # EIO marks end of file on a pseudo-terminal
                data = b""
            if not data:
                self._readable.discard(fd)
            self._to_host += framing.encode_frames(kind, data)
            relayed += len(data)
        if outputs:
            child.status.record_relay()
        return relayed

    def _send_to_host(self, message: FromAgent) -> None:
        """Queue `message` after all that the worker has sent so far."""
        if self.child:
            self._relay_output(self.child, [])
        self._to_host += framing.encode_frames(framing.AGENT, framing.encode_message(message))

    def _flush_queues(self) -> None:
        _write_nonblocking(self.monitor.reply_fd, self.monitor.replies)
        _write_nonblocking(_HOST_OUT, self._to_host)
        if not (child := self.child):
            return
        for fd, queue in ((child.commands, self._to_worker), (child.stdin, self._to_stdin)):
            try:
                _write_nonblocking(fd, queue)
            except OSError:
                queue.clear()
        if self._stdin_ended and not self._to_stdin and child.stdin not in (-1, *child.outputs):
            os.close(child.stdin)
            child.stdin = -1

    def _reap_child(self) -> None:
        exit_statuses = forks.reap_children()  # these include orphans that the monitor adopts
        if not (child := self.child) or child.pid not in exit_statuses:
            return
        self.monitor.finish_worker(child.status)
        if self._files and exit_statuses[child.pid] >= 0:  # a killed child fails the run anyway
            self._files.wait_for_writers(lambda: self._relay_output(child, list(child.outputs)))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.worker_pid, signal.SIGKILL)
        # Bounded, because a daemon started by the child may never stop writing.
        for _ in range(64):
            if not self._relay_output(child, list(child.outputs)):
                break
        if child.watcher:
            self._send_to_host(CommandLookups(child.watcher.list_lookups()))
        files = postmortem.receive_files(child.files)
        exited = postmortem.describe_exit(exit_statuses[child.pid], child.status, files)
        exited.timed_out = child.timed_out
        self._to_host += framing.encode_frames(framing.AGENT, framing.encode_message(exited))
        for fd in files:
            os.close(fd)
        child.close()
        self.child = None
        self._readable.clear()
        self._to_worker.clear()

    def _process_host_input(self) -> bool:
        """Read and dispatch frames from the host. Return True in a newly forked child."""
        if not (data := os.read(_HOST_IN, framing.MAX_FRAME)):
            raise EOFError
        for kind, payload in self._frames.feed_bytes(data):
            if kind == framing.WORKER and self.child:
                self._to_worker += payload
                self._flush_queues()  # so that the worker starts while the next frame is handled
            elif kind == framing.STDIN:
                self._to_stdin += payload
            elif kind == framing.FILE and self._files:
                self._files.append_seed(payload)
            elif kind == framing.AGENT:
                for message in self._messages.feed_bytes(payload):
                    self._execute_command(message)
                    if self.child and not self.child.pid:
                        return True
        return False

    def _execute_command(self, message: to_guest.ToAgent) -> None:
        match message:
            case to_guest.Start():
                if message.fork:
                    self.scratch = message.fork.scratch
                    processes.include_init_descendants()
                self.command, self.child = message.command, WorkerProcess(message)
                self._readable = {self.child.channel, self.child.flush_pipe, *self.child.outputs}
                self._readable.add(self.monitor.request_fd)
                self.monitor.worker_pid = self.child.worker_pid
            case to_guest.FilePlan():
                self._files, self._file_plan = Files(message, self.scratch), message
            case to_guest.Seed() if self._files:
                self._files.begin_seed(message.label, message.name)
            case to_guest.BeginWatching() if self._files and self._file_plan:
                self._files.begin_watching()
                if self._file_plan.lists_discarded:
                    self.monitor.start_watching(self._file_plan)
            case to_guest.EndOfInput():
                self._stdin_ended = True
            case to_guest.Resize() if self.child:
                self.child.resize_terminal(message.size)
            case to_guest.Signal() if self.child:
                self.child.send_signal(signal.Signals[message.name])
            case to_guest.Finish():
                self._finishing = True

    def _send_files(self) -> None:
        os.set_blocking(_HOST_OUT, True)
        with open(_HOST_OUT, "wb", closefd=False) as host:
            host.write(self._to_host)
            host.writelines(
                self._files.iter_frames(self.monitor.list_changed_files()) if self._files else ()
            )
            host.write(framing.encode_frames(framing.AGENT, framing.encode_message(Finished())))


def _write_nonblocking(fd: int, queue: bytearray) -> None:
    if queue:
        with contextlib.suppress(BlockingIOError):
            del queue[: os.write(fd, queue)]


def _choose_scratch_directory() -> str:
    """Return an unused path, preferably outside the temp directory, which must appear empty."""
    for parent in ("/var/tmp", os.environ.get("TMPDIR") or "/tmp"):
        directory = generate_scratch_path(parent)
        with contextlib.suppress(OSError):  # os.access ignores Landlock rules
            os.mkdir(directory)
            os.rmdir(directory)
            break
    return directory


def main() -> None:
    if "PYTEST_SANDBOX" in os.environ:  # unset for the `host` provider
        mark_as_confined()
    agent = Agent()
    child = agent.serve_until_fork()
    if agent.command is not None:
        exec_command(agent.command)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    client.connection = agent.monitor.create_client()
    if child.fork:
        from pytest_sandbox.guest.forking.handover import serve_as_proxy

        serve_as_proxy(child.ends, child.listener_outbox)
    from pytest_sandbox.guest.worker.main import run_worker

    sys.exit(run_worker(child.ends, agent.scratch))
