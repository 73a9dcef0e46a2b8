"""Third-party detectors, unpatched, under `fake_provider`."""

import asyncio

import botocore.session
import botocore.utils
import cloud_detect
import google.auth
import google.auth.transport.requests
import pytest
from ec2_metadata import EC2Metadata
from google.auth.compute_engine import _metadata as google_metadata
from opentelemetry.resource.detector import azure, containerid
from opentelemetry.resourcedetector import gcp_resource_detector
from opentelemetry.sdk.extension.aws import resource as aws

CLOUDS = {
    "alibaba": "alibaba",
    "aws": "aws",
    "aws-xen": "aws",
    "azure": "azure",
    "digitalocean": "do",
    "gcp": "gcp",
    "oracle": "oci",
    "vultr": "vultr",
}


@pytest.mark.parametrize("profile", CLOUDS)
def test_cloud_detect_by_files(fake_provider, profile):
    fake_provider(profile, metadata="refused")
    assert cloud_detect.provider() == CLOUDS[profile]


# Its URL for Alibaba repeats `latest/meta-data`, so the real service has no answer either.
@pytest.mark.parametrize("profile", [name for name in CLOUDS if name != "alibaba"])
def test_cloud_detect_by_http(fake_provider, profile):
    fake_provider(profile, files={"/sys": None})
    assert asyncio.run(cloud_detect.async_provider()) == CLOUDS[profile]


def test_botocore_through_imdsv2(fake_provider):
    simulation = fake_provider("aws")
    session = botocore.session.Session()
    assert botocore.utils.IMDSRegionProvider(session).provide() == "us-east-1"
    credentials = session.get_credentials()
    assert (credentials.method, credentials.token) == ("iam-role", "simulated-session-token")
    reads = [request for request in simulation.requests if request.method == "GET"]
    assert reads and all("x-aws-ec2-metadata-token" in request.headers for request in reads)
    assert session.create_client("sts", "us-east-1").meta.service_model.operation_names


def test_botocore_on_ecs(fake_provider):
    fake_provider("aws-ecs", "aws")
    assert botocore.session.Session().get_credentials().method == "container-role"


@pytest.mark.parametrize(("profile", "answer"), [("gcp", True), ("aws", False), ("none", False)])
def test_google_ping(fake_provider, profile, answer):
    fake_provider(profile)
    assert google_metadata.ping(google.auth.transport.requests.Request(), retry_count=1) is answer


def test_google_default_credentials(fake_provider):
    fake_provider("gcp")
    credentials, project = google.auth.default()
    credentials.refresh(google.auth.transport.requests.Request())
    assert (project, credentials.token) == ("example-project", "simulated-access-token")
    assert credentials.universe_domain == "googleapis.com"


def test_under_none_all_find_nothing(fake_provider, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "the real machine's")
    fake_provider("docker", "gcp")
    fake_provider("none")
    session = botocore.session.Session()
    assert cloud_detect.provider() == "unknown"
    assert session.get_credentials() is botocore.utils.IMDSRegionProvider(session).provide() is None
    assert not google_metadata.detect_gce_residency_linux()
    assert not containerid.ContainerResourceDetector().detect().attributes


def test_ec2_metadata(fake_provider):
    fake_provider("aws")
    instance = EC2Metadata()
    assert (instance.region, instance.instance_profile_name) == ("us-east-1", "example-role")
    assert instance.network_interfaces[instance.mac].vpc_id.startswith("vpc-")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("profile", "detector", "attribute", "value"),
    [
        ("aws", aws.AwsEc2ResourceDetector, "host.type", "m6i.large"),
        ("aws-ecs", aws.AwsEcsResourceDetector, "aws.ecs.launchtype", "fargate"),
        ("aws-lambda", aws.AwsLambdaResourceDetector, "faas.name", "example-fn"),
        ("azure", azure.AzureVMResourceDetector, "cloud.region", "westeurope"),
        ("azure-app-service", azure.AzureAppServiceResourceDetector, "service.name", "example"),
        ("azure-functions", azure.AzureFunctionsResourceDetector, "cloud.provider", "azure"),
        ("docker", containerid.ContainerResourceDetector, "container.id", "0123456789abcdef" * 4),
        ("gcp", gcp_resource_detector.GoogleCloudResourceDetector, "cloud.region", "us-central1"),
        (
            "cloud-run",
            gcp_resource_detector.GoogleCloudResourceDetector,
            "cloud.platform",
            "gcp_cloud_run",
        ),
        (
            "kubernetes-gke",
            gcp_resource_detector.GoogleCloudResourceDetector,
            "k8s.cluster.name",
            "example-cluster",
        ),
    ],
)
def test_opentelemetry(fake_provider, profile, detector, attribute, value):
    gcp_resource_detector._metadata.get_metadata.cache_clear()
    gcp_resource_detector._metadata.is_available.cache_clear()
    fake_provider(profile)
    assert detector().detect().attributes[attribute] == value
