"""E2B's micro-VMs. See docs/providers.md."""

from pytest_sandbox.providers.e2b.provider import E2BProvider

PROVIDER = E2BProvider()
