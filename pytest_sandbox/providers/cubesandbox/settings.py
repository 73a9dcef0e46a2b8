"""The settings that CubeSandbox's provider and its service share."""

from dataclasses import dataclass

from pytest_sandbox.providers.cloud import settings as variables


@dataclass(frozen=True, kw_only=True)
class CubeSettings(variables.CloudSettings):
    """The `CUBE_*` variables."""

    auto_resume: bool
    proxy_node: str
    proxy_port: int
    domain: str
