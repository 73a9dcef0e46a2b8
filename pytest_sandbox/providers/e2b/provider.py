"""Reads the settings from the environment, and connects to the service when first needed."""

from pytest_sandbox.providers.cloud import settings as variables
from pytest_sandbox.providers.cloud.provider import CloudProvider
from pytest_sandbox.providers.cloud.service import CloudAPI
from pytest_sandbox.providers.e2b.settings import (
    PYTHON,
    PYTHON_TEMPLATE,
    E2BSettings,
    build_duration_error,
)
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.traits import BUILT_IN

_PYTHON_OF_BASE = "3.11"


class E2BProvider(CloudProvider[E2BSettings]):
    """The provider named `e2b`."""

    traits = BUILT_IN["e2b"]
    rate_variable = "E2B_HOURLY_RATE"
    prices = (0.0504, 0.0162, 0.0)

    def load_settings(self) -> E2BSettings:
        key = variables.get_key("E2B_API_KEY", "a key from the E2B dashboard")
        keep = variables.get_bool("E2B_AUTO_PAUSE", True)
        auto_resume = variables.get_bool("E2B_AUTO_RESUME", True) and keep
        domain = variables.get_host("E2B_DOMAIN", "e2b.app")
        return E2BSettings(
            name="e2b",
            title="E2B",
            key_variable="E2B_API_KEY",
            key=key,
            endpoint=variables.get_url("E2B_API_URL", f"https://api.{domain}"),
            image_variable="E2B_TEMPLATE",
            image=variables.get_text(
                "E2B_TEMPLATE", "base" if PYTHON == _PYTHON_OF_BASE else PYTHON_TEMPLATE
            ),
            create_timeout=600,  # it may have to build a template
            ttl_seconds=min(
                variables.get_int("E2B_TIMEOUT", 3600, "seconds"), variables.MAX_TTL_SECONDS
            ),
            keep=keep,
            lifecycle=(auto_resume,),
            auto_resume=auto_resume,
            domain=domain,
            sandbox_url=variables.get_url("E2B_SANDBOX_URL"),
            plan_limit=variables.get_int("E2B_PLAN_LIMIT", variables.DAY, "seconds"),
        )

    def reject_unsupported(self, request: Request, settings: E2BSettings) -> None:
        if request.duration and request.duration > settings.plan_limit:
            raise build_duration_error(request.duration, settings.plan_limit)

    def create_api(self, settings: E2BSettings) -> CloudAPI:
        from pytest_sandbox.providers.e2b.service import E2BService

        return E2BService(settings)
