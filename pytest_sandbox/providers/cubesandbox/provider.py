"""Reads the settings from the environment, and connects to the service when first needed."""

from pytest_sandbox.providers.cloud import settings as variables
from pytest_sandbox.providers.cloud.provider import CloudProvider
from pytest_sandbox.providers.cloud.service import CloudAPI, MachineSpec
from pytest_sandbox.providers.cubesandbox.settings import CubeSettings
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.traits import BUILT_IN


class CubeProvider(CloudProvider[CubeSettings]):
    """The provider named `cubesandbox`."""

    traits = BUILT_IN["cubesandbox"]
    rate_variable = "CUBE_HOURLY_RATE"

    def load_settings(self) -> CubeSettings:
        template = variables.get_required("CUBE_TEMPLATE", "the id of a template in your cluster")
        keep = variables.get_bool("CUBE_AUTO_PAUSE", True)
        auto_resume = variables.get_bool("CUBE_AUTO_RESUME", True) and keep
        request_timeout = variables.get_int("CUBE_REQUEST_TIMEOUT", 120, "seconds")
        idle_timeout = variables.get_int("CUBE_TIMEOUT", 3600, "seconds")
        return CubeSettings(
            name="cubesandbox",
            title="CubeSandbox",
            key_variable="CUBE_API_KEY",
            key=variables.get_key("CUBE_API_KEY"),
            endpoint=variables.get_url("CUBE_API_URL", "http://127.0.0.1:3000"),
            image_variable="CUBE_TEMPLATE",
            image=template,
            ttl_seconds=min(idle_timeout, variables.MAX_TTL_SECONDS),
            keep=keep,
            lifecycle=(auto_resume,),
            request_timeout=request_timeout,
            create_timeout=request_timeout,
            auto_resume=auto_resume,
            proxy_node=variables.get_host("CUBE_PROXY_NODE_IP"),
            proxy_port=variables.get_int("CUBE_PROXY_PORT_HTTP", 80, "a port", maximum=65535),
            domain=variables.get_host("CUBE_SANDBOX_DOMAIN", "cube.app"),
        )

    def build_spec(self, request: Request, settings: CubeSettings) -> MachineSpec:
        return super().build_spec(request, settings)._replace(size=None)  # the template decides

    def create_api(self, settings: CubeSettings) -> CloudAPI:
        from pytest_sandbox.providers.cubesandbox.service import CubeService

        return CubeService(settings)
