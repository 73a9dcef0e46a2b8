"""Daytona: its cloud on the 2.x SDK, a self-hosted server on the 0.x SDK. See docs/providers.md."""

from pytest_sandbox.providers.daytona.provider import DaytonaProvider

PROVIDER = DaytonaProvider()
