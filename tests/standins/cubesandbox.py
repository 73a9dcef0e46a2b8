"""CubeSandbox's API and proxy. Its SDK has no request models, so the fields are listed here."""

from aiohttp import web

from tests.standins.base import MachineConfig, MockHttpError, format_timestamp, register_route
from tests.standins.envd import EnvdMockServer

TEMPLATES = ("tpl-python", "tpl-other")
FIELDS = {"templateID", "timeout", "metadata", "envVars", "allow_internet_access", "lifecycle"}


class MockServer(EnvdMockServer):
    user = "root"

    def reset_state(self):
        super().reset_state()
        self.domain = "cube.app"
        #: Some versions lose a sandbox's metadata when they pause it.
        self.forgets_labels = False

    @property
    def env(self):
        return {
            "CUBE_API_URL": self.url,
            "CUBE_API_KEY": self.key,
            "CUBE_TEMPLATE": TEMPLATES[0],
            "CUBE_PROXY_NODE_IP": "127.0.0.1",
            "CUBE_PROXY_PORT_HTTP": str(self.port),
        }

    def get_machine_env(self, name):
        return {}

    def get_machine_id(self, request):
        routed = request.host.removeprefix("49983-").removesuffix(f".{self.domain}")
        return request.match_info.get("id") or (routed if routed != request.host else None)

    def resolve_machine(self, request):
        if not (machine := self.machines.get(self.get_machine_id(request))):
            raise MockHttpError(410, "the sandbox was killed")
        if machine.terms.auto_resume:
            self.change_state(machine, "running")
        if machine.state != "running":
            raise MockHttpError(504, "Gateway Time-out")
        self.extend_deadline(machine)  # the timeout counts idle time
        return machine

    def change_state(self, machine, state):
        if state == "paused" and self.forgets_labels:
            machine.terms.labels = {}
        super().change_state(machine, state)

    @register_route("POST", "/sandboxes")
    async def create_sandbox(self, request):
        body = await request.json()
        if unknown := body.keys() - FIELDS:
            raise MockHttpError(400, f"unknown fields: {unknown}")
        if body["templateID"] not in TEMPLATES:
            raise MockHttpError(404, f"template {body['templateID']} not found")
        lifecycle = body.get("lifecycle", {})
        terms = MachineConfig(
            image=body["templateID"],
            labels=body.get("metadata", {}),
            network=body.get("allow_internet_access", True),
            ttl_seconds=body.get("timeout", 300),
            on_timeout="paused" if lifecycle.get("onTimeout") == "pause" else "gone",
            auto_resume=lifecycle.get("autoResume", False),
            raw=body,
        )
        return web.json_response(self.build_summary(self.launch_machine(terms)), status=201)

    @register_route("GET", "/v2/sandboxes")
    async def list_sandboxes(self, request):
        """As in 0.8.0 and later: `limit` is validated, and the cursor is a response header."""
        if not 1 <= int(request.query.get("limit", 100)) <= 1000:
            raise MockHttpError(400, "limit must be between 1 and 1000")
        pairs = filter(None, request.query.get("metadata", "").split("&"))
        labels = dict(pair.split("=", 1) for pair in pairs)
        machines, next_token = self.get_page(labels, request.query.get("nextToken"))
        headers = {"x-next-token": next_token} if next_token else {}
        return web.json_response(list(map(self._build_detail, machines)), headers=headers)

    @register_route("GET", "/sandboxes/{id}")
    async def get_sandbox(self, request):
        return self._build_detail(self.find_machine(request))

    @register_route("POST", "/sandboxes/{id}/connect")
    async def resume_sandbox(self, request):
        self.change_state(machine := self.find_machine(request), "running")
        return self.build_summary(machine)

    @register_route("POST", "/sandboxes/{id}/timeout")
    async def renew_sandbox(self, request):
        machine = self.find_machine(request)
        machine.terms.ttl_seconds = (await request.json())["timeout"]
        self.extend_deadline(machine)

    @register_route("POST", "/sandboxes/{id}/pause")
    async def pause_sandbox(self, request):
        self.change_state(self.find_machine(request), "paused")

    def _build_detail(self, machine):
        return self.build_summary(machine) | {
            "state": machine.state,
            "metadata": machine.terms.labels or None,
            "startedAt": format_timestamp(machine.started),
            "endAt": format_timestamp(
                machine.deadline if machine.state == "running" else machine.changed
            ),
        }
