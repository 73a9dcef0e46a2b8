"""A self-hosted CubeSandbox cluster. See docs/providers.md."""

from pytest_sandbox.providers.cubesandbox.provider import CubeProvider

PROVIDER = CubeProvider()
