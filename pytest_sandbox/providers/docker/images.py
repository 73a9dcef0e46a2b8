"""The user's base image, and the derived image that holds the dependencies."""

import contextlib
import sys
import time
from typing import Any, NamedTuple

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.docker.confinement import HOME, VAULT, VENV, User
from pytest_sandbox.providers.docker.container import Container, start_container
from pytest_sandbox.providers.docker.engine import LABEL, Engine, find_image, translate_errors
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.workspace.dependencies.cache_key import compute_dependency_key
from pytest_sandbox.workspace.provision import SYSTEM_PATH
from pytest_sandbox.workspace.upload.digests import compute_key
from pytest_sandbox.workspace.upload.layout import Layout
from pytest_sandbox.workspace.upload.remote import PYTHON_FIX, Remote

_FORMAT = 1
_REPOSITORY = f"{LABEL}-dependencies"
_POLL_SECONDS = 0.2


class Image(NamedTuple):
    """An image that the engine has."""

    name: str
    id: str
    path: str
    #: The command for the image's Python. Set only for a prepared image.
    python: str


def describe_base(engine: Engine, request: Request) -> str:
    """Return a description of the base image, pulling it if `request.may_pull` is set."""
    if not request.may_pull and find_image(engine, name := _get_base_name(request)) is None:
        return f"{name}, which has yet to be pulled"
    return get_base_image(engine, request).name


def _get_base_name(request: Request) -> str:
    return request.policy.image_for("docker") or "python:{}.{}-slim".format(*sys.version_info)


def get_base_image(engine: Engine, request: Request) -> Image:
    name = _get_base_name(request)
    details = find_image(engine, name)
    if details is None:
        request.progress(f"pulling {name}")
        fix = "build or pull it, log in to its registry, or choose another with --sandbox-image"
        with translate_errors(f"get the image {name}", fix):
            events = list(engine.pull(name, stream=True, decode=True))
        if (details := find_image(engine, name)) is None:
            reason = events[-1].get("error") if events else "the pull gave nothing"
            raise Unavailable(f"Docker could not get the image {name}: {reason}", fix)
    return _parse_image(name, details)


def prepare_image(engine: Engine, base: Image, layout: Layout, user: User) -> Image:
    key = compute_key(_FORMAT, base.id, user, compute_dependency_key(layout))
    name = f"{_REPOSITORY}:{key}"
    if (details := find_image(engine, name)) is None:
        container, python = _start_builder(engine, base, layout.request)
        try:
            details = _await_concurrent_build(
                engine, container, key, layout.request
            ) or _build_image(engine, container, python, base, layout, user, key)
        finally:
            container.stop()
    return _parse_image(name, details)


def _await_concurrent_build(
    engine: Engine, builder: Container, key: str, request: Request
) -> dict[str, Any] | None:
    """Wait for another run's build and return its image, or None once we hold the lock.

    A second concurrent build would overwrite the image's tag.
    """
    name, lock = f"{_REPOSITORY}:{key}", f"{LABEL}-building-{key}"
    if not builder.acquire_name(lock):
        request.progress(f"waiting for the run that is installing the same dependencies, in {lock}")
        while not find_image(engine, name) and not builder.acquire_name(lock):
            time.sleep(_POLL_SECONDS)
    return find_image(engine, name)


def _build_image(
    engine: Engine,
    container: Container,
    python: str,
    base: Image,
    layout: Layout,
    user: User,
    key: str,
) -> dict[str, Any]:
    from pytest_sandbox.workspace.dependencies.install import install_dependencies

    request, policy = layout.request, layout.request.policy
    with Remote(container.spawn, python, request.progress) as remote:
        if policy.setup:
            entries = layout.list_entries(reveal=False)
            roots = [entry.path for entry in layout.select_roots(entries)]
            # a volume hides the image's files there anyway
            remote.call_step("reset_paths", VAULT, roots, True)
            remote.copy_entries(entries)
        install_dependencies(remote, layout, VENV, key)
        container.send_command("configure_image", *user, HOME, VAULT)
        # Remove the project's files. The reply also confirms that `configure_image` has finished.
        remote.call_step("reset_paths", VAULT, [])
        # An image supersedes older images with the same slot.
        slot = compute_key(
            *(sys.prefix, base.name, user, policy.install, policy.requirements, policy.setup),
            policy.setup and layout.root,
        )
        labels = {LABEL: "image", f"{LABEL}.python": python, f"{LABEL}.slot": slot}
        # Podman before 4.9.3 ignores labels in the request's body.
        changes = [f"LABEL {name}={value}" for name, value in labels.items()]
        with translate_errors("save the dependencies as an image"):
            engine.commit(container.id, _REPOSITORY, key, pause=False, changes=changes)
    with translate_errors("list its images"):
        image: dict[str, Any] = engine.inspect_image(f"{_REPOSITORY}:{key}")
        siblings = engine.images(filters={"label": f"{LABEL}.slot={slot}"})
    for older in siblings:
        if older["Id"] != image["Id"] and any(
            _REPOSITORY in tag for tag in older["RepoTags"] or ()
        ):
            with (
                contextlib.suppress(Unavailable),
                translate_errors("remove an image that is in use"),
            ):
                engine.remove_image(older["Id"])
    return image


def _start_builder(engine: Engine, base: Image, request: Request) -> tuple[Container, str]:
    # Only a setup command needs the network: everything else comes from the host.
    network = "bridge" if request.policy.setup else "none"
    limits = {"NetworkMode": network, "SecurityOpt": ["no-new-privileges"]}
    config = {"Image": base.id, "WorkingDir": "/", "HostConfig": limits}
    for python in ("python3", "python"):
        try:
            return start_container(
                engine, config, python=python, project=request.project.root
            ), python
        except Unavailable as refusal:
            if python not in refusal.reason or "not found" not in refusal.reason:
                raise
    raise Unavailable(f"the image {base.name} has no Python", PYTHON_FIX)


def _parse_image(name: str, details: dict[str, Any]) -> Image:
    config = details.get("Config") or {}
    env = dict(item.partition("=")[::2] for item in config.get("Env") or ())
    python = (config.get("Labels") or {}).get(f"{LABEL}.python", "")
    return Image(name, details["Id"], env.get("PATH", SYSTEM_PATH), python)
