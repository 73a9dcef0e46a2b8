"""Lists and removes this plugin's containers, cache volumes and images on an engine."""

import contextlib
import time
from typing import Any

from pytest_sandbox.providers.docker.container import await_removals
from pytest_sandbox.providers.docker.engine import (
    LABEL,
    Engine,
    EngineNotFoundError,
    translate_errors,
)
from pytest_sandbox.providers.protocol import Leftover

_FILES, _DEPENDENCIES = "cached files", "cached dependencies"
_START_TIMEOUT = 60


def list_leftovers(engine: Engine) -> list[Leftover]:
    await_removals()
    with translate_errors("list what it holds"):
        containers = engine.containers(all=True, filters={"label": f"{LABEL}=container"})
        volumes = engine.volumes(filters={"label": f"{LABEL}=volume"})["Volumes"] or ()
        images = engine.images(filters={"label": f"{LABEL}=image"})
    live = [container for container in containers if _is_live(container)]
    used = {item["ImageID"] for item in live} | {
        mount.get("Name") for item in live for mount in item["Mounts"]
    }
    return [
        *(
            Leftover(item["Names"][0][1:], item["State"], _get_project(item), item in live)
            for item in containers
        ),
        *(
            Leftover(item["Name"], _FILES, _get_project(item), item["Name"] in used)
            for item in volumes
        ),
        *(
            Leftover(item["Id"][7:19], _DEPENDENCIES, _get_project(item), item["Id"] in used)
            for item in images
        ),
    ]


def remove_leftover(engine: Engine, leftover: Leftover) -> None:
    fix = "try again when no run is using it"
    with contextlib.suppress(EngineNotFoundError), translate_errors(f"remove {leftover.id}", fix):
        if leftover.state == _FILES:
            engine.remove_volume(leftover.id)
        elif leftover.state == _DEPENDENCIES:
            engine.remove_image(leftover.id)
        else:
            engine.remove_container(leftover.id, v=True, force=True)


def _is_live(container: dict[str, Any]) -> bool:
    """Return True if a run is using `container`. A container exits when its run does."""
    is_starting = (
        container["State"] == "created" and time.time() - container["Created"] < _START_TIMEOUT
    )
    return bool(is_starting or container["State"] in ("running", "removing"))


def _get_project(resource: dict[str, Any]) -> str:
    return str((resource.get("Labels") or {}).get(f"{LABEL}.project", ""))
