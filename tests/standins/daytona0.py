"""A self-hosted Daytona server's API and toolbox, as the 0.x SDK uses them."""

import asyncio
import json

import daytona_api_client as api
import daytona_toolbox_api_client as toolbox
from aiohttp import web

from tests.standins import base
from tests.standins.base import DATA, MachineConfig, MockHttpError, register_route

SNAPSHOTS = (None, "daytona-base")
PREFIXES = {"stdout": b"\x01\x01\x01", "stderr": b"\x02\x02\x02"}
COMMAND = "/toolbox/{id}/process/session/{session}/command/{pid}"


async def validate_body(model, request):
    body = await request.json()
    try:
        unknown = model.from_dict(body).additional_properties
    except ValueError as error:
        raise MockHttpError(400, str(error)) from None
    if unknown:
        raise MockHttpError(400, f"unknown fields: {unknown}")
    return body


class MockServer(base.MockServer):
    user = "daytona"

    def reset_state(self):
        super().reset_state()
        #: Whether new machines end up in the state "error".
        self.fails_to_start = False

    @property
    def env(self):
        return {"DAYTONA_API_KEY": self.key, "DAYTONA_SERVER_URL": self.url}

    def get_machine_env(self, name):
        return {"DAYTONA_SANDBOX_ID": name}

    def build_error_body(self, refusal, plane):
        return {"statusCode": refusal.status, "message": refusal.message}

    @register_route("POST", "/sandbox")
    async def create_sandbox(self, request):
        body = await validate_body(api.CreateSandbox, request)
        if body.get("snapshot") not in SNAPSHOTS:
            raise MockHttpError(400, f"Snapshot {body['snapshot']} not found")
        if body.get("gpu") and body.get("autoDeleteInterval") != 0:
            raise MockHttpError(400, "a GPU sandbox must be ephemeral")
        terms = MachineConfig(
            image=body.get("snapshot") or body.get("buildInfo", {}).get("dockerfileContent"),
            labels=body.get("labels", {}),
            network=not body.get("networkBlockAll"),
            ttl_seconds=60 * body.get("autoStopInterval", 15),
            on_timeout="gone" if body.get("autoDeleteInterval") == 0 else "stopped",
            cpus=body.get("cpu", 1),
            memory_mb=1024 * body.get("memory", 1),
            gpu=bool(body.get("gpu")),
            raw=body,
        )
        machine = self.launch_machine(terms)
        if self.fails_to_start:
            self.change_state(machine, "error")
        return self._build_detail(machine)

    @register_route("GET", "/sandbox")
    async def list_sandboxes(self, request):
        labels = json.loads(request.query.get("labels", "{}"))
        machines, cursor = self.get_page(labels, request.query.get("cursor"))
        return {
            "items": [self._build_detail(machine) for machine in machines],
            "nextCursor": cursor,
        }

    @register_route("GET", "/sandbox/{id}")
    async def get_sandbox(self, request):
        return self._build_detail(self.find_machine(request))

    @register_route("POST", "/sandbox/{id}/start")
    async def resume_sandbox(self, request):
        return self._apply_state(request, "running")

    @register_route("POST", "/sandbox/{id}/stop")
    async def pause_sandbox(self, request):
        return self._apply_state(request, "stopped")

    @register_route("DELETE", "/sandbox/{id}")
    async def delete_sandbox(self, request):
        return self._apply_state(request, "gone")

    @register_route("POST", "/sandbox/{id}/last-activity")
    async def renew_sandbox(self, request):
        self.extend_deadline(self.find_machine(request))
        return web.Response(status=201)

    @register_route("POST", "/toolbox/{id}/process/session", DATA)
    async def open_session(self, request):
        self._resolve_machine(request)
        await validate_body(toolbox.CreateSessionRequest, request)
        return web.Response(status=201)

    @register_route("POST", "/toolbox/{id}/process/session/{session}/exec", DATA)
    async def start(self, request):
        machine, body = (
            self._resolve_machine(request),
            await validate_body(toolbox.SessionExecuteRequest, request),
        )
        command = await machine.run(["/bin/sh", "-c", body["command"]])
        command.echoes = not body.get("suppressInputEcho")
        return web.json_response({"cmdId": str(command.pid)}, status=202)

    @register_route("GET", COMMAND, DATA)
    async def describe_command(self, request):
        command = self._find_command(request)[1]
        return {"id": str(command.pid), "command": "", "exitCode": command.status}

    @register_route("POST", f"{COMMAND}/input", DATA)
    async def send_input(self, request):
        machine, command = self._find_command(request)
        text = (await validate_body(toolbox.SessionSendInputRequest, request))["data"]
        data = text.removesuffix("\n").encode() + b"\n"
        if command.echoes:
            command.output.append(("stdout", data))
        self.feed_input(machine, command, data)

    @register_route("GET", f"{COMMAND}/logs", DATA)
    async def attach_stream(self, request):
        machine, command = self._find_command(request)

        async def iter_lines():
            """Yield complete lines only, always starting from the first."""
            partial = dict.fromkeys(PREFIXES, b"")
            async for _, name, data in command.iter_output(0):
                *complete, partial[name] = (partial[name] + data).split(b"\n")
                for line in complete:
                    yield PREFIXES[name] + line + b"\n"

        async def handle_pings():
            async for _ in socket:
                pass

        socket = web.WebSocketResponse()
        await socket.prepare(request)
        reader = asyncio.create_task(handle_pings())
        try:
            await self.relay_stream(request, machine, iter_lines(), socket.send_bytes)
            await socket.close()
        finally:
            reader.cancel()
        return socket

    def _apply_state(self, request, state):
        self.change_state(machine := self.find_machine(request), state)
        return self._build_detail(machine)

    def _resolve_machine(self, request):
        self._check_api_key(request)
        if (machine := self.find_machine(request)).state != "running":
            raise MockHttpError(400, "the sandbox is not started")
        self.extend_deadline(machine)  # a request is activity, and a running process is not
        return machine

    def _find_command(self, request):
        machine = self._resolve_machine(request)
        if command := machine.commands.get(int(request.match_info["pid"])):
            return machine, command
        raise MockHttpError(404, "session not found")

    def _build_detail(self, machine):
        return {
            "id": machine.id,
            "name": machine.id,
            "organizationId": "stand-in",
            "user": self.user,
            "env": {},
            "labels": machine.terms.labels,
            "public": False,
            "kvm": False,
            "networkBlockAll": not machine.terms.network,
            "target": "local",
            "cpu": machine.terms.cpus,
            "gpu": int(machine.terms.gpu),
            "memory": machine.terms.memory_mb // 1024,
            "disk": 3,
            "state": {"running": "started", "gone": "destroyed"}.get(machine.state, machine.state),
            "toolboxProxyUrl": f"{self.url}/toolbox",
        }
