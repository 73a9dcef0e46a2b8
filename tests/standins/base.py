"""The base of the mock servers: HTTP server, request log, lifetimes and fault injection."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from tests.standins.machine import MockMachine

CONTROL, DATA = "control", "data"


@dataclass
class LoggedRequest:
    #: The name of the handler, such as "create_sandbox" or "send_input".
    action: str
    machine: str | None
    headers: dict
    body: bytes
    status: int = 0


@dataclass
class InjectedFailure:
    #: None never sends a response.
    status: int | None
    times: float = float("inf")
    #: CONTROL, DATA, an action, or None for all.
    on: str | None = None
    machine: str | None = None
    #: Perform the request, then fail instead of replying.
    after: bool = False


@dataclass
class MachineConfig:
    """The creation parameters of a machine, in a service-independent form."""

    image: str | None
    labels: dict
    network: bool
    ttl_seconds: float
    #: "paused", "stopped" or "gone".
    on_timeout: str
    auto_resume: bool = False
    cpus: float = 2
    memory_mb: int = 512
    gpu: bool = False
    #: The original request body.
    raw: dict = field(default_factory=dict)


class MockHttpError(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


def format_timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def register_route(method, path, plane=CONTROL):
    def mark_handler(handler):
        handler.route_spec = (method, path, plane)
        return handler

    return mark_handler


class MockServer:
    user = "user"

    def __init__(self):
        self.key = f"e2b_{os.urandom(20).hex()}"
        self.machines = {}
        self.log, self._retired = [], set()
        self.reset_state()

    def reset_state(self):
        self._retired |= {entry.machine for entry in self.log if entry.machine}
        self.log = []
        #: The bytes written to each command's stdin.
        self.inputs = {}
        self.failures = []
        #: Seconds added to each request.
        self.latency = 0
        #: How many times faster than real time its timeouts run.
        self.speed = 1
        self.page_size = 100
        #: Seconds that a machine may run continuously, if the service has such a limit.
        self.plan_limit = 3600
        #: These two apply to machines created later.
        self.disk_bytes, self.confines = None, True
        self.key_is_valid = True
        self._replays = {}
        for name in list(self.machines):
            self.destroy_machine(name)

    # For tests

    def get_actions(self):
        return [entry.action for entry in self.log]

    def inject_failure(self, status, **options):
        self.failures.append(InjectedFailure(status, **options))

    def abort_streams(self):
        self._call_in_loop(self._abort_streams)

    def pause_streams(self):
        """Stop sending on the open streams, without closing them."""
        self._call_in_loop(lambda: self._stalled.update(self._streams))

    def destroy_machine(self, name):
        self._call_in_loop(lambda: self.change_state(self.machines[name], "gone"))

    def set_state(self, name, state):
        self._call_in_loop(lambda: self.change_state(self.machines[name], state))

    def fill_disk(self, name):
        machine = self.machines[name]

        async def write_zeros():
            command = await machine.run(["sh", "-c", "cat /dev/zero > ~/ballast"])
            return b"".join([chunk async for _, _, chunk in command.iter_output(0)])

        output = asyncio.run_coroutine_threadsafe(write_zeros(), self._loop).result()
        assert b"No space left" in output

    def add_foreign_machine(self, labels, state="running"):
        """Create a machine that belongs to another client."""
        terms = MachineConfig("base", labels, True, 3600, "gone")
        machine = self._call_in_loop(lambda: self.launch_machine(terms))
        if state != "running":
            self.set_state(machine.id, state)
        return machine

    # For the services

    def launch_machine(self, terms, token=None):
        if token and token in self._replays:
            return self._replays[token]
        name = f"i{os.urandom(10).hex()}"
        options = {"disk_bytes": self.disk_bytes, "confines": self.confines}
        machine = MockMachine(name, user=self.user, env=self.get_machine_env(name), **options)
        machine.terms, machine.create_token = terms, os.urandom(16).hex()
        self.machines[name] = self._replays[token] = machine
        self.extend_deadline(machine)
        return machine

    def extend_deadline(self, machine, seconds=None):
        machine.deadline = time.time() + (seconds or machine.terms.ttl_seconds) / self.speed

    def change_state(self, machine, state):
        if state != "running":
            self._abort_streams(machine)
        if state == "gone":
            self.machines.pop(machine.id).tear_down()
        elif state != machine.state:
            machine.enter_state(state)
            if state == "running":
                self.extend_deadline(machine)

    def find_machine(self, request):
        if machine := self.machines.get(self.get_machine_id(request)):
            return machine
        raise MockHttpError(404, "the sandbox was not found", "NOT_FOUND")

    def get_page(self, labels, cursor):
        """Return the page of machines with `labels` at `cursor`, and the next cursor."""
        matches = [
            machine
            for machine in self.machines.values()
            if labels.items() <= machine.terms.labels.items()
        ]
        end = int(cursor or 0) + self.page_size
        return matches[int(cursor or 0) : end], str(end) if end < len(matches) else None

    def feed_input(self, machine, command, data):
        self.inputs.setdefault((machine.id, command.pid), bytearray()).extend(data)
        command.write(data)

    async def relay_stream(self, request, machine, chunks, send):
        """Stream `chunks`, unless a test aborts or pauses the stream."""
        self._streams[request.transport] = machine
        transport = request.transport
        try:
            async for chunk in chunks:
                if transport in self._stalled:
                    await asyncio.Event().wait()
                await send(chunk)
        finally:
            self._streams.pop(transport, None)
            self._stalled.discard(transport)

    def get_machine_id(self, request):
        return request.match_info.get("id")

    def build_error_body(self, refusal, plane):
        return {"code": refusal.code or refusal.status, "message": refusal.message}

    # The server

    def __enter__(self):
        self._streams, self._stalled = {}, set()
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        run = self._loop.run_until_complete
        self._thread = threading.Thread(
            target=run, args=[self._serve_requests(listener)], daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.reset_state()
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()

    async def _serve_requests(self, listener):
        app = web.Application(client_max_size=8 << 20)
        handlers = [getattr(self, name) for name in dir(type(self))]
        for handler in (candidate for candidate in handlers if hasattr(candidate, "route_spec")):
            app.router.add_route(*handler.route_spec[:2], self._wrap_handler(handler))
        runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None
        )
        await runner.setup()
        await web.SockSite(runner, listener).start()
        while not self._stop.is_set():
            for machine in list(self.machines.values()):
                if machine.state == "running" and time.time() > machine.deadline:
                    self.change_state(machine, machine.terms.on_timeout)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), 0.05)
        await runner.cleanup()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _wrap_handler(self, handler):
        plane = handler.route_spec[2]

        async def handle_request(request):
            body = await request.read()
            entry = LoggedRequest(
                handler.__name__, self.get_machine_id(request), {**request.headers}, body
            )
            # An SDK may still query a machine from the previous test, whose stream was aborted.
            if entry.machine not in self._retired:
                self.log.append(entry)
            await asyncio.sleep(self.latency)
            failure = self._take_failure(entry, plane)
            try:
                if not failure or failure.after:
                    if plane == CONTROL:
                        self._check_api_key(request)
                    reply = await handler(request)
                if failure and failure.status is None:
                    await asyncio.Event().wait()
                if failure:
                    raise MockHttpError(failure.status, "the mock server injected a failure")
            except MockHttpError as refusal:
                reply = web.json_response(
                    self.build_error_body(refusal, plane), status=refusal.status
                )
            if not isinstance(reply, web.StreamResponse):
                reply = web.Response(status=204) if reply is None else web.json_response(reply)
            entry.status = reply.status
            return reply

        return handle_request

    def _check_api_key(self, request):
        provided = request.headers.get("X-API-Key") or request.headers.get("Authorization", "")
        if provided.removeprefix("Bearer ") != self.key or not self.key_is_valid:
            # Echo the key, as the worst-case service would, to test redaction.
            raise MockHttpError(
                401, f"the key {provided} has expired or is unknown", "UNAUTHORIZED"
            )

    def _take_failure(self, entry, plane):
        for failure in self.failures:
            is_match = failure.on in (None, plane, entry.action) and failure.machine in (
                None,
                entry.machine,
            )
            if is_match and failure.times > 0:
                failure.times -= 1
                return failure
        return None

    def _abort_streams(self, only=None):
        for transport, machine in list(self._streams.items()):
            if only in (None, machine):
                transport.abort()

    def _call_in_loop(self, function):
        async def call_function():
            return function()

        return asyncio.run_coroutine_threadsafe(call_function(), self._loop).result()
