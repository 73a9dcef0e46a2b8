"""The `kubernetes` provider."""

import posixpath
from typing import TYPE_CHECKING, cast

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.paths import is_within
from pytest_sandbox.providers.cloud.provider import CloudProvider
from pytest_sandbox.providers.cloud.service import CloudAPI, CloudClient, MachineSize, MachineSpec
from pytest_sandbox.providers.kubernetes import manifest, status
from pytest_sandbox.providers.kubernetes.settings import KubernetesSettings, from_environment
from pytest_sandbox.providers.protocol import Request, Sandbox
from pytest_sandbox.routing.traits import BUILT_IN

if TYPE_CHECKING:
    from pytest_sandbox.providers.kubernetes.pool import PodPool

#: Retries for pods that are evicted or deleted while starting.
_MAX_RETRIES = 2
_SYSTEM_PATHS = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr")


class KubernetesProvider(CloudProvider[KubernetesSettings]):
    """A cloud whose machines are pods, which last for one run."""

    traits = BUILT_IN["kubernetes"]
    rate_variable = "SANDBOX_KUBERNETES_HOURLY_RATE"
    default_size = MachineSize(0, 512)  # `memory` alone reserves no CPU

    def load_settings(self) -> KubernetesSettings:
        return from_environment()

    def create_api(self, settings: KubernetesSettings) -> CloudAPI:
        from pytest_sandbox.providers.kubernetes.service import PodService

        return PodService(settings)

    def make_pool(self, client: CloudClient) -> "PodPool":
        from pytest_sandbox.providers.kubernetes.pool import PodPool

        return PodPool(client)

    def check(self, request: Request) -> str:
        super().check(request)
        pool = cast("PodPool", self.get_pool())
        pool.client.call_with_retry(pool.pods.check_rights)
        image = self.build_spec(request, self.load_settings()).image
        return f"pod of {image} in {pool.pods.namespace}"

    def start(self, request: Request) -> Sandbox:
        for _ in range(_MAX_RETRIES):
            try:
                return super().start(request)
            except Unavailable as refusal:
                if not status.is_disruption(refusal.reason):
                    raise
        return super().start(request)

    def build_spec(self, request: Request, settings: KubernetesSettings) -> MachineSpec:
        spec = super().build_spec(request, settings)
        image = spec.image or manifest.get_image(manifest.read_template(settings.template))
        return spec._replace(image=image, directories=_list_read_directories(request))


def _list_read_directories(request: Request) -> tuple[str, ...]:
    from pytest_sandbox.workspace.upload.layout import Layout

    layout = Layout(request, "/")
    named = (*request.policy.read, *request.project.named)
    directories = set()
    for path in (layout.map_path(entry) for entry in named if not layout.is_in_project(entry)):
        directory = posixpath.dirname(path)
        if directory in ("/", "/opt", "/var") or any(
            is_within(directory, root) for root in _SYSTEM_PATHS
        ):
            raise Unavailable(
                f"{path} cannot be placed in a pod without hiding the image's {directory}",
                "copy it into the project, or mount it with a pod template",
            )
        directories.add(directory)
    return tuple(sorted(directories))
