"""Daytona Cloud's API and toolbox, as the 2.x SDK uses them."""

import base64
import importlib
import json
import re
import time

from aiohttp import web

from tests.standins import base
from tests.standins.base import DATA, MachineConfig, MockHttpError, format_timestamp, register_route

#: Frames that a process's log keeps.
RETAINED = 200
ACTIONS = {"stop": "stopped", "pause": "paused", "delete": "gone"}


async def validate_body(name, request):
    package, model = name.split(".")
    module = re.sub(r"(?<=.)(?=[A-Z])", "_", model).lower()
    models = importlib.import_module(f"daytona.v2._gen.{package}.models.{module}")
    body = await request.json()
    fields = getattr(models, model).model_fields
    if unknown := body.keys() - {field.alias or key for key, field in fields.items()}:
        raise MockHttpError(400, f"unknown fields: {unknown}", "BAD_REQUEST")
    try:
        getattr(models, model).from_dict(body)
    except ValueError as error:
        raise MockHttpError(400, str(error), "BAD_REQUEST") from None
    return body


class MockServer(base.MockServer):
    user = "daytona"

    def reset_state(self):
        super().reset_state()
        self.images = {"daytona-base": "daytona-base"}
        #: The names of images still being imported. A wait request completes the import.
        self.importing = set()
        #: The code of the 403 that an account without GPUs gets.
        self.gpu_refusal = None

    @property
    def env(self):
        return {"DAYTONA_API_KEY": self.key, "DAYTONA_V2_API_URL": self.url}

    def get_machine_env(self, name):
        return {"DAYTONA_SANDBOX_ID": name, "DAYTONA_SANDBOX_TOKEN": "for-the-machine-alone"}

    def build_error_body(self, refusal, plane):
        source = "DAYTONA_DAEMON" if refusal.code == "CURSOR_EXPIRED" else "DAYTONA_API"
        first = {"firstAvailableCursor": refusal.message} if source == "DAYTONA_DAEMON" else {}
        return {"code": refusal.code, "message": refusal.message, "source": source, **first}

    @register_route("POST", "/sandboxes")
    async def create_sandbox(self, request):
        return self._create_machine(
            request, await validate_body("api.CreateSandboxRequest", request)
        )

    @register_route("POST", "/sandboxes/gpu")
    async def create_gpu(self, request):
        if self.gpu_refusal:
            raise MockHttpError(403, self.gpu_refusal.replace("_", " ").lower(), self.gpu_refusal)
        body = await validate_body("api.CreateGpuSandboxRequest", request)
        if body.setdefault("memory_mib", 196608) < 2048:
            raise MockHttpError(400, "a GPU needs 2048 MiB", "BAD_REQUEST")
        return self._create_machine(
            request, {"cores_max": 8, "memory_max_mib": body["memory_mib"]} | body
        )

    @register_route("POST", "/images")
    async def pull_image(self, request):
        body = await validate_body("api.CreateImageRequest", request)
        name, source = body["name"], json.dumps(body["source"])
        if name not in self.images:
            self.importing.add(name)
        if self.images.setdefault(name, source) != source:  # the same import may be repeated
            raise MockHttpError(409, "another image has that name", "IMAGE_NAME_TAKEN")
        return self._build_image_detail(name)

    @register_route("GET", "/images/{name}")
    async def describe_image(self, request):
        if request.query.get("wait") == "ready":
            self.importing.discard(request.match_info["name"])
        return self._build_image_detail(request.match_info["name"])

    @register_route("GET", "/sandboxes/search")
    async def list_sandboxes(self, request):
        labels = json.loads(request.query.get("labels", "{}"))
        machines, cursor = self.get_page(labels, request.query.get("cursor"))
        items = [self._build_detail(machine) | {"cursor": machine.id} for machine in machines]
        return {
            "sandboxes": items,
            "total": len(items),
            "total_relation": "eq",
            "next_cursor": cursor,
        }

    @register_route("GET", "/sandboxes/batch-wait")
    async def wait(self, request):
        names = ",".join(request.query.getall("ids")).split(",")
        return {
            "sandboxes": [
                self._build_detail(self.machines[name]) for name in names if name in self.machines
            ]
        }

    @register_route("GET", "/sandboxes/{id}")
    async def get_sandbox(self, request):
        return self._build_detail(self.find_machine(request))

    @register_route("POST", "/sandboxes/{id}/access-token")
    async def create_token(self, request):
        expiry = format_timestamp(time.time() + 3600)
        token = {"access_token": self.find_machine(request).create_token, "token_type": "Bearer"}
        return token | {"expires_at": expiry, "operations": ["toolbox"]}

    @register_route("PATCH", "/sandboxes/{id}/lifecycle-policy")
    async def renew_sandbox(self, request):
        machine = self.find_machine(request)
        body = await validate_body("api.UpdateSandboxLifecyclePolicyRequest", request)
        self.extend_deadline(machine, body["timeout_seconds"])
        return {"id": machine.id, "lifecycle_policy": {"wake_on_request": False}}

    @register_route("POST", "/sandboxes/{id}/{verb:start|resume}")
    async def resume_sandbox(self, request):
        return self._apply_state(request, "running")

    @register_route("POST", "/sandboxes/{id}/stop")
    async def pause_sandbox(self, request):
        return self._apply_state(request, "stopped")

    @register_route("DELETE", "/sandboxes/{id}")
    async def delete_sandbox(self, request):
        self.change_state(machine := self.find_machine(request), "gone")
        return {"id": machine.id, "status": "deleted"}

    @register_route("POST", "/toolbox/{id}/processes", DATA)
    async def start(self, request):
        machine, body = (
            self._resolve_machine(request),
            await validate_body("toolbox.CreateProcessRequest", request),
        )
        command = await machine.run(body["argv"])
        return {
            "id": str(command.pid),
            "kind": "exec",
            "state": "running",
            "cwd": machine.home,
            "stdin": body["stdin"],
            "keepLogs": body["keepLogs"],
            "createdAt": format_timestamp(time.time()),
            "truncatedHead": False,
        }

    @register_route("POST", "/toolbox/{id}/processes/{pid}/stdin", DATA)
    async def send_input(self, request):
        machine, command = self._find_command(request)
        body = await validate_body("toolbox.StdinRequest", request)
        is_packed = body.get("encoding") == "base64"
        self.feed_input(
            machine, command, (base64.b64decode if is_packed else str.encode)(body["data"])
        )

    @register_route("GET", "/toolbox/{id}/processes/{pid}/logs", DATA)
    async def attach_stream(self, request):
        machine, command = self._find_command(request)
        oldest = max(len(command.output) - RETAINED, 0)
        start = int(request.query.get("cursor", oldest))
        if start < oldest:
            raise MockHttpError(409, str(oldest), "CURSOR_EXPIRED")

        async def iter_events():
            async for index, name, data in command.iter_output(start):
                frame = {"channel": name, "cursor": str(index + 1), "timestamp": 1}
                frame |= {"data": base64.b64encode(data).decode(), "encoding": "base64"}
                yield f"event: log\ndata: {json.dumps(frame)}\n\n".encode()
            yield b'event: eof\ndata: {"cursor": "end"}\n\n'

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await self.relay_stream(request, machine, iter_events(), response.write)
        return response

    def _create_machine(self, request, body):
        if body.get("image") in self.importing:
            raise MockHttpError(409, "the image is not ready", "IMAGE_NOT_READY")
        if body.get("image", "daytona-base") not in self.images:
            raise MockHttpError(404, "no such image", "IMAGE_NOT_FOUND")
        policy = body.get("lifecycle_policy", {})
        action = policy.get("on_timeout", "pause" if body.get("persistent") else "delete")
        if action != "delete" and not body.get("persistent"):
            raise MockHttpError(400, f"{action} needs a persistent sandbox", "BAD_REQUEST")
        terms = MachineConfig(
            image=self.images[body["image"]] if "image" in body else None,
            labels=body.get("labels", {}),
            network=not body.get("network_policy", {}).get("block_all"),
            ttl_seconds=policy.get("timeout_seconds", 300),
            on_timeout=ACTIONS[action],
            # A test can use, and be billed for, the limit rather than the request.
            cpus=2 * body.get("cores_max", 16),
            memory_mb=body.get("memory_max_mib", 196608),
            gpu="gpu" in body,
            raw=body,
        )
        machine = self.launch_machine(terms, request.headers.get("Idempotency-Key"))
        return self._build_detail(machine) | {
            "access_token": machine.create_token,
            "wait_cap_seconds": 60,
        }

    def _apply_state(self, request, state):
        self.change_state(machine := self.find_machine(request), state)
        return self._build_detail(machine)

    def _resolve_machine(self, request):
        machine = self.find_machine(request)
        if request.headers.get("Authorization") != f"Bearer {machine.create_token}":
            raise MockHttpError(401, "the sandbox token is wrong", "UNAUTHORIZED")
        if machine.state != "running":
            raise MockHttpError(409, "the sandbox is not running", "SANDBOX_NOT_RUNNING")
        return machine

    def _find_command(self, request):
        machine = self._resolve_machine(request)
        if command := machine.commands.get(int(request.match_info["pid"])):
            return machine, command
        raise MockHttpError(404, "no such process", "PROCESS_NOT_FOUND")

    def _build_detail(self, machine):
        return {
            "id": machine.id,
            "name": machine.id,
            "class": "linux",
            "status": machine.state,
            "version": int(machine.changed * 1000),
            "start_pending": False,
            "persistent": machine.terms.on_timeout != "gone" or not machine.terms.raw,
            "labels": machine.terms.labels,
            "cpu": machine.terms.cpus / 2,
            "cores_max": 16,
            "memory_mib": machine.terms.memory_mb,
            "disk_mib": 10240,
            "port_map": [],
            "region_id": "earth",
            "updated_at": format_timestamp(machine.changed),
            "toolbox_proxy_url": f"{self.url}/toolbox",
        }

    def _build_image_detail(self, name):
        flags = dict.fromkeys(
            ("anonymous", "default", "deprecated", "format_outdated", "platform"), False
        )
        dates = dict.fromkeys(("created_at", "updated_at"), format_timestamp(time.time()))
        kind = {"class": "linux", "format_version": 1, "origin": "registry", "retention": "pinned"}
        status = "building" if name in self.importing else "ready"
        return {"id": name, "name": name, "status": status, **flags, **dates, **kind}
