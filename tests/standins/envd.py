"""The envd agent in E2B and CubeSandbox machines, and the common part of their APIs."""

import asyncio
import base64
import json
import struct

from aiohttp import web
from e2b.envd.process import process_pb

from tests.standins.base import DATA, MockHttpError, MockServer, register_route

CODES = {401: "unauthenticated", 404: "not_found", 429: "resource_exhausted"}


def encode_envelope(message, flag=0):
    body = json.dumps(message).encode()
    return struct.pack("!BI", flag, len(body)) + body


def validate_body(model, body):
    try:
        model.from_json(body)
    except (ValueError, TypeError) as error:
        raise MockHttpError(400, f"not a {model.__name__}: {error}") from None
    return json.loads(body)


class EnvdMockServer(MockServer):
    def reset_state(self):
        super().reset_state()
        #: If True, a command produces no more output after a pause. The real agent can block on the
        #: connection that the pause broke, and then serves no other.
        self.mutes_paused_commands = False
        self._muted = set()

    def change_state(self, machine, state):
        if state == "paused" and self.mutes_paused_commands:
            self._muted.update(
                command for command in machine.commands.values() if command.status is None
            )
        super().change_state(machine, state)

    def resolve_machine(self, request):
        """Return the running machine that `request` targets, as the service's proxy would."""
        raise NotImplementedError

    @register_route("GET", "/health", DATA)
    async def check_health(self, request):
        self.resolve_machine(request)

    @register_route("POST", "/process.Process/Start", DATA)
    async def start(self, request):
        machine = self._get_authorised_machine(request)
        process = validate_body(process_pb.StartRequest, (await request.read())[5:])["process"]
        command = await machine.run([process["cmd"], *process.get("args", ())])
        if limit := request.headers.get("Connect-Timeout-Ms"):
            seconds = int(limit) / 1000 / self.speed
            asyncio.get_running_loop().call_later(seconds, self._time_out, machine, command)
        return await self._stream_events(request, machine, command, 0)

    @register_route("POST", "/process.Process/Connect", DATA)
    async def attach_stream(self, request):
        machine = self._get_authorised_machine(request)
        command = self._find_command(
            machine, validate_body(process_pb.ConnectRequest, (await request.read())[5:])
        )
        # Output produced while no client was attached is lost.
        return await self._stream_events(request, machine, command, len(command.output))

    @register_route("POST", "/process.Process/SendInput", DATA)
    async def send_input(self, request):
        machine = self._get_authorised_machine(request)
        message = validate_body(process_pb.SendInputRequest, await request.read())
        self.feed_input(
            machine,
            self._find_command(machine, message),
            base64.b64decode(message["input"]["stdin"]),
        )
        return {}

    def build_summary(self, machine):
        return {
            "sandboxID": machine.id,
            "templateID": machine.terms.image,
            "clientID": "stand-in",
            "envdVersion": "0.6.13",
            "envdAccessToken": machine.create_token,
        }

    @register_route("DELETE", "/sandboxes/{id}")
    async def delete_sandbox(self, request):
        self.change_state(self.find_machine(request), "gone")

    def build_error_body(self, refusal, plane):
        if plane == DATA and refusal.status in CODES:
            return {"code": CODES[refusal.status], "message": refusal.message}
        return {"code": refusal.status, "message": refusal.message}

    def _get_authorised_machine(self, request):
        machine = self.resolve_machine(request)
        if request.headers.get("X-Access-Token") != machine.create_token:
            raise MockHttpError(401, "the access token is wrong")
        return machine

    def _find_command(self, machine, message):
        command = machine.commands.get(message["process"]["pid"])
        if command is None or command.status is not None:
            raise MockHttpError(404, f"process with pid {message['process']['pid']} not found")
        return command

    def _time_out(self, machine, command):
        if command.status is None and machine.state == "running":
            machine.send_signal("SIGKILL")

    async def _stream_events(self, request, machine, command, start):
        async def iter_events():
            yield encode_envelope({"event": {"start": {"pid": command.pid}}})
            if command in self._muted:
                await asyncio.Event().wait()
            async for _, name, data in command.iter_output(start):
                yield encode_envelope({"event": {"data": {name: base64.b64encode(data).decode()}}})
            end = {"exited": True, "status": f"exit status {command.status}"}
            end |= {"exitCode": command.status} if command.status else {}
            yield encode_envelope({"event": {"end": end}}) + encode_envelope({}, flag=2)

        response = web.StreamResponse(headers={"Content-Type": "application/connect+json"})
        await response.prepare(request)
        await self.relay_stream(request, machine, iter_events(), response.write)
        return response
