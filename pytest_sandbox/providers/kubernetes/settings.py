"""The `SANDBOX_KUBERNETES_*` variables."""

import os
import re
import sys
from dataclasses import dataclass, replace

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.providers.cloud import settings as variables

NAMESPACE, CONTEXT, IMAGE, TEMPLATE, START_TIMEOUT = (
    f"SANDBOX_KUBERNETES_{name}"
    for name in ("NAMESPACE", "CONTEXT", "IMAGE", "POD_TEMPLATE", "START_TIMEOUT")
)
_MIN_TTL, _MAX_TTL = 20, 240


@dataclass(frozen=True, kw_only=True)
class KubernetesSettings(variables.CloudSettings):
    """The Kubernetes settings. An empty `namespace` or `context` uses the kubeconfig's."""

    kubeconfig: str
    context: str
    namespace: str
    #: The path of the pod template, if there is one.
    template: str
    start_timeout: int


def from_environment() -> KubernetesSettings:
    namespace = variables.get_text(NAMESPACE).lower()
    if not re.fullmatch(r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?", namespace):
        raise InvalidValueError(
            f"{NAMESPACE} is {variables.get_text(NAMESPACE)!r}. "
            "Set it to the name of a namespace: letters, digits and hyphens."
        )
    template = variables.get_text(TEMPLATE)
    settings = KubernetesSettings(
        name="kubernetes",
        title="Kubernetes",
        key_variable="KUBECONFIG",
        key="",
        endpoint="",
        image_variable=IMAGE,
        image=variables.get_text(IMAGE),
        ttl_seconds=_MAX_TTL,
        keep=False,
        is_isolated=False,
        request_timeout=30,
        kubeconfig=variables.get_text("KUBECONFIG"),
        context=variables.get_text(CONTEXT),
        namespace=namespace,
        template=template and os.path.abspath(os.path.expanduser(template)),
        start_timeout=variables.get_int(START_TIMEOUT, 600, "seconds"),
    )
    # The TTL must exceed the reconnect timeout plus the renewal interval.
    return replace(
        settings, ttl_seconds=round(min(max(2 * settings.reconnect_timeout, _MIN_TTL), _MAX_TTL))
    )


def get_default_image() -> str:
    return "python:{}.{}-slim".format(*sys.version_info)
