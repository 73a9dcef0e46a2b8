"""Connects to a container engine, and translates its errors to Unavailable."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pytest_sandbox.errors import Unavailable, describe_root_cause, make_missing_extra_error
from pytest_sandbox.providers.docker.local_client import LocalEngine, find_local_socket

LABEL = "pytest-sandbox"
START_FIX = (
    "start Docker, or Podman's socket (`systemctl --user start podman.socket`), or point "
    "DOCKER_HOST at an engine that this user may use"
)
_CONNECT_TIMEOUT = 10
_CALL_TIMEOUT = 900  # saving a large image takes minutes
_SETTINGS = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")

#: A `docker.APIClient`. The SDK ships no types, and is imported only when it is needed.
Engine = Any


def connect_engine() -> Engine:
    if sys.platform == "win32":  # a container gets the host's paths and user, which must be POSIX
        raise Unavailable("the docker provider needs Linux or macOS here", "run under WSL 2")
    return _connect_cached(*map(os.environ.get, _SETTINGS))


@functools.cache
def import_sdk() -> Any:
    """Return the SDK. Cached: pytester unloads modules, and a reimport has new exceptions."""
    try:
        import docker.errors
    except ImportError:
        raise make_missing_extra_error("docker") from None
    return docker


@functools.cache
def _connect_cached(address: str | None, *_other_settings: str | None) -> Engine:
    if importlib.util.find_spec("docker") is None:
        raise make_missing_extra_error("docker")

    def open_with(opener: Callable[[], Engine]) -> Engine:
        try:
            engine = opener()
        except Unavailable:
            raise
        except Exception as error:  # each transport raises its own types
            location = f" at {address}" if address else ""
            raise Unavailable(
                f"the Docker engine{location} does not answer ({describe_root_cause(error)})",
                START_FIX,
            ) from None
        engine.timeout = _CALL_TIMEOUT
        return engine

    @functools.cache
    def get_sdk_client() -> Engine:
        options = {"timeout": _CONNECT_TIMEOUT, "max_pool_size": 64}
        if path:
            return open_with(lambda: import_sdk().APIClient(f"unix://{path}", **options))
        return open_with(lambda: import_sdk().from_env(**options).api)

    if path := find_local_socket():
        return open_with(lambda: LocalEngine(path, get_sdk_client, _CONNECT_TIMEOUT))
    return get_sdk_client()


def is_local(engine: Engine) -> bool:
    """Return True for an engine on a Unix socket. A loopback port may be a remote tunnel."""
    return isinstance(engine, LocalEngine) or engine.base_url == "http+docker://localhost"


def build_engine_environment(engine: Engine) -> dict[str, str]:
    """Return an environment in which the SDK connects to `engine`."""
    overrides = {"DOCKER_HOST": f"unix://{engine.path}"} if isinstance(engine, LocalEngine) else {}
    return {**os.environ, **overrides}


class EngineNotFoundError(Unavailable):
    """The engine has no such image, container or volume."""


@contextlib.contextmanager
def translate_errors(operation: str, fix: str = "see the engine's log") -> Iterator[None]:
    """Convert engine errors raised during `operation` into a one-line Unavailable."""
    try:
        yield
    except Exception as error:
        if explanation := getattr(error, "explanation", None):
            kind = (
                EngineNotFoundError if getattr(error, "status_code", None) == 404 else Unavailable
            )
            raise kind(f"Docker could not {operation}: {explanation}", fix) from None
        # The exceptions of `requests` are OSErrors.
        if isinstance(error, OSError | import_sdk().errors.DockerException):
            raise Unavailable(
                f"Docker could not {operation}: {describe_root_cause(error)}", START_FIX
            ) from None
        raise


def find_image(engine: Engine, name: str) -> dict[str, Any] | None:
    with (
        contextlib.suppress(EngineNotFoundError),
        translate_errors(f"look up {name}", "correct --sandbox-image"),
    ):
        return dict(engine.inspect_image(name))
    return None
