"""Container sandboxes, on any engine that implements the Docker API."""

from pytest_sandbox.providers.docker.provider import DockerProvider

PROVIDER = DockerProvider()
