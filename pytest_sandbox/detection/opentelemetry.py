"""Maps layers and their details to OpenTelemetry's semantic conventions."""

from pytest_sandbox.detection.rules import CLOUD, CONTAINER, PLATFORM, RULES

#: Layer -> (cloud.provider, cloud.platform). The conventions allow custom values, so other
#: platforms use their layer names.
_CLOUDS = {
    "aws-lambda": ("aws", "aws_lambda"),
    "aws-ecs": ("aws", "aws_ecs"),
    "aws-codebuild": ("aws", "aws_codebuild"),
    "sagemaker": ("aws", "aws_sagemaker"),
    "aws": ("aws", "aws_ec2"),
    "cloud-run": ("gcp", "gcp_cloud_run"),
    "app-engine": ("gcp", "gcp_app_engine"),
    "gcp": ("gcp", "gcp_compute_engine"),
    "azure-functions": ("azure", "azure.functions"),
    "azure-app-service": ("azure", "azure.app_service"),
    "azure-container-apps": ("azure", "azure.container_apps"),
    "azure": ("azure", "azure.vm"),
    "alibaba": ("alibaba_cloud", "alibaba_cloud_ecs"),
    "oracle": ("oracle_cloud", "oracle_cloud_compute"),
    "hetzner": ("hetzner", "hetzner.cloud_server"),
    "vultr": ("vultr", "vultr.cloud_compute"),
}
_ATTRIBUTES = {
    "environment": "deployment.environment.name",
    "function_name": "faas.name",
    "instance_id": "host.id",
    "instance_type": "host.type",
    "machine_id": "host.id",
    "namespace": "k8s.namespace.name",
}
#: Emitted only for layers that belong to the reported cloud.provider.
_CLOUD_ATTRIBUTES = {
    "account_id": "cloud.account.id",
    "region": "cloud.region",
    "zone": "cloud.availability_zone",
}


def build_resource_attributes(layers: dict[str, dict[str, str]]) -> dict[str, str]:
    """Return resource attributes for `layers`, which maps names to details, most specific first."""
    kinds = {rule.name: rule.kind for rule in RULES}
    clouds = [name for name in layers if kinds.get(name, PLATFORM) in (PLATFORM, CLOUD)]
    attributes = {}
    if clouds:
        provider, platform = _CLOUDS.get(clouds[0], (clouds[0], clouds[0]))
        attributes = {"cloud.provider": provider, "cloud.platform": platform}
    for name, details in reversed(layers.items()):
        names = _ATTRIBUTES
        if _CLOUDS.get(name, (name,))[0] == attributes.get("cloud.provider"):
            names = names | _CLOUD_ATTRIBUTES
        attributes |= {names[key]: value for key, value in details.items() if key in names}
        if kinds.get(name) == CONTAINER and name != "kubernetes":
            attributes["container.runtime.name"] = name
    return attributes
