import pytest

from pytest_sandbox.detection import probes


@pytest.fixture(autouse=True)
def long_probe_timeout(request, monkeypatch):
    """Extend the probe timeout, which a garbage collection in this process could exceed."""
    if "default_probe_timeout" not in request.fixturenames:
        monkeypatch.setattr(probes, "TIMEOUT_SECONDS", 20)


@pytest.fixture
def default_probe_timeout():
    """Keep the real probe timeout, for a test that expects no response."""
