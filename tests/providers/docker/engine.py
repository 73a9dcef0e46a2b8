"""The real engine and image that `.ci/docker.sh` provides."""

import contextlib
import os

from pytest_sandbox.providers.docker import leftovers
from pytest_sandbox.providers.docker.engine import connect_engine, import_sdk
from pytest_sandbox.routing.policy import Policy
from tests.prerequisites import require_condition


def get_test_image():
    image = os.environ.get("PYTEST_SANDBOX_TEST_IMAGE")
    require_condition(
        image, "an image with Python in PYTEST_SANDBOX_TEST_IMAGE (see .ci/docker.sh)"
    )
    return image


def make_image_policy(**changes):
    return Policy(**{"image": (("docker", get_test_image()),), "install": "none", **changes})


def list_project_leftovers(project):
    """Return the containers and volumes of `project`. Images are shared, so are omitted."""
    matches = (
        leftover
        for leftover in leftovers.list_leftovers(connect_engine())
        if leftover.project == str(project)
    )
    return [leftover for leftover in matches if leftover.state != "cached dependencies"]


@contextlib.contextmanager
def build_modified_image(command):
    """Yield the test image after `command`; then remove it and the images derived from it."""
    base = get_test_image()
    engine, name = import_sdk().from_env().api, f"local/changed:{os.urandom(4).hex()}"
    container = engine.create_container(base, ["sh", "-c", command], network_disabled=True)
    try:
        engine.start(container)
        assert engine.wait(container)["StatusCode"] == 0
        image_id = engine.commit(container, *name.split(":"))["Id"]
    finally:
        engine.remove_container(container, force=True)
    try:
        yield name
    finally:
        for child in (image for image in engine.images() if image["ParentId"] == image_id):
            engine.remove_image(child["Id"])
        engine.remove_image(name)
