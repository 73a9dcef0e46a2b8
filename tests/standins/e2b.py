"""E2B's API and proxy."""

import time
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from e2b.api.client import models

from tests.standins.base import MachineConfig, MockHttpError, format_timestamp, register_route
from tests.standins.envd import EnvdMockServer

#: Template name -> whether it supports custom sizes.
TEMPLATES = {"base": False, "flexible": True}


async def validate_body(model, request):
    body = await request.json()
    try:
        unknown = model.from_dict(body).additional_properties
    except (KeyError, TypeError, ValueError) as error:
        raise MockHttpError(400, f"not a {model.__name__}: {error!r}") from None
    if unknown:
        raise MockHttpError(400, f"unknown fields: {unknown}")
    return body


class MockServer(EnvdMockServer):
    def reset_state(self):
        super().reset_state()
        self.templates = dict(TEMPLATES)
        #: The image that each template was built from.
        self.builds = {}

    @property
    def env(self):
        return {"E2B_API_KEY": self.key, "E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url}

    def get_machine_env(self, name):
        return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": name}

    def get_machine_id(self, request):
        return request.match_info.get("id") or request.headers.get("E2b-Sandbox-Id")

    def resolve_machine(self, request):
        machine = self.machines.get(self.get_machine_id(request))
        if machine and machine.terms.auto_resume:
            self.change_state(machine, "running")
        if not machine or machine.state != "running":
            raise MockHttpError(502, "The sandbox was not found")
        return machine

    def extend_deadline(self, machine, seconds=None):
        super().extend_deadline(machine, seconds)
        machine.deadline = min(machine.deadline, machine.started + self.plan_limit / self.speed)

    @register_route("POST", "/v2/sandboxes")
    async def create_sandbox(self, request):
        body = await validate_body(models.NewSandboxV2, request)
        resumes = body.get("autoResume", {}).get("enabled", False)
        if body["templateID"] not in self.templates:
            raise MockHttpError(404, f"template '{body['templateID']}' not found")
        if body.get("timeout", 300) > self.plan_limit:
            raise MockHttpError(400, "the timeout is longer than the plan allows")
        if resumes and not body.get("autoPause"):
            raise MockHttpError(400, "autoResume needs autoPause")
        if "cpuCount" in body and not self.templates[body["templateID"]]:
            raise MockHttpError(400, "the template has a fixed size")
        terms = MachineConfig(
            image=body["templateID"],
            labels=body.get("metadata", {}),
            network=body.get("allow_internet_access", True),
            ttl_seconds=body.get("timeout", 300),
            on_timeout="paused" if body.get("autoPause") else "gone",
            auto_resume=resumes,
            cpus=body.get("cpuCount", 2),
            memory_mb=body.get("memoryMB", 512),
            raw=body,
        )
        machine = self.launch_machine(terms, request.headers.get("Idempotency-Key"))
        return web.json_response(self.build_summary(machine), status=201)

    @register_route("POST", "/v3/templates")
    async def request_build(self, request):
        name = (await validate_body(models.TemplateBuildRequestV3, request))["name"]
        ids = {"templateID": name, "buildID": "first", "public": False}
        return web.json_response(ids | {"names": [name], "tags": [], "aliases": []}, status=202)

    @register_route("POST", "/v2/templates/{template}/builds/{build}")
    async def start_build(self, request):
        name = request.match_info["template"]
        self.builds[name] = (await validate_body(models.TemplateBuildStartV2, request))["fromImage"]
        self.templates[name] = False
        return web.Response(status=202)

    @register_route("GET", "/templates/{template}/builds/{build}/status")
    async def get_build_status(self, request):
        ids = {"templateID": request.match_info["template"], "buildID": "first"}
        return ids | {"status": "ready", "logs": [], "logEntries": []}

    @register_route("GET", "/v2/sandboxes")
    async def list_sandboxes(self, request):
        pairs = parse_qsl(request.query.get("metadata", ""))
        labels = {unquote(name): unquote(value) for name, value in pairs}
        machines, cursor = self.get_page(labels, request.query.get("nextToken"))
        headers = {"X-Next-Token": cursor} if cursor else {}
        return web.json_response(
            [self._build_detail(machine) for machine in machines], headers=headers
        )

    @register_route("GET", "/sandboxes/{id}")
    async def get_sandbox(self, request):
        return self._build_detail(self.find_machine(request))

    @register_route("POST", "/v2/sandboxes/{id}/connect")
    async def resume_sandbox(self, request):
        machine, body = (
            self.find_machine(request),
            await validate_body(models.ConnectSandboxV2, request),
        )
        before = machine.deadline if machine.state == "running" else 0
        self.change_state(machine, "running")
        self.extend_deadline(machine, body.get("timeout", 300))
        machine.deadline = max(before, machine.deadline)
        return self.build_summary(machine)

    @register_route("POST", "/sandboxes/{id}/timeout")
    async def renew_sandbox(self, request):
        machine, body = (
            self.find_machine(request),
            await validate_body(models.SandboxTimeoutRequest, request),
        )
        if machine.state != "running":
            raise MockHttpError(404, "the sandbox is not running")
        self.extend_deadline(machine, body["timeout"])

    @register_route("POST", "/sandboxes/{id}/pause")
    async def pause_sandbox(self, request):
        if (machine := self.find_machine(request)).state == "paused":
            raise MockHttpError(409, "the sandbox is paused already")
        self.change_state(machine, "paused")

    def _build_detail(self, machine):
        return self.build_summary(machine) | {
            "state": machine.state,
            "metadata": machine.terms.labels,
            "startedAt": format_timestamp(machine.started),
            "endAt": format_timestamp(
                machine.deadline if machine.state == "running" else time.time()
            ),
            "cpuCount": machine.terms.cpus,
            "memoryMB": machine.terms.memory_mb,
            "diskSizeMB": 10240,
            "pausedRetentionSeconds": machine.terms.raw.get("pausedRetentionSeconds"),
            "expiresAt": None,
        }
