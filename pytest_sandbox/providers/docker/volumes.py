"""Named volumes that persist on the engine between runs of a project."""

import contextlib
from typing import Any

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.paths import ensure_cache_directory
from pytest_sandbox.providers.docker.engine import LABEL, Engine, translate_errors
from pytest_sandbox.workspace.upload.digests import compute_key


class Volume:
    """A named volume for one kind, project and user. It may not exist yet."""

    def __init__(self, engine: Engine, kind: str, project: str, user: object) -> None:
        self._engine = engine
        self.name = f"{LABEL}-{kind}-{compute_key(ensure_cache_directory(), project, user)}"
        self._labels = {LABEL: "volume", f"{LABEL}.project": project}

    def ensure_exists(self) -> None:
        """Create the volume. A mount would too, but Podman 4 then drops the labels for `ls`."""
        with contextlib.suppress(Unavailable), translate_errors("create a volume that may exist"):
            self._engine.create_volume(self.name, labels=self._labels)

    def build_mount(self, target: str) -> dict[str, Any]:
        options = {"NoCopy": True, "Labels": self._labels}
        return {"Type": "volume", "Source": self.name, "Target": target, "VolumeOptions": options}

    def try_remove(self) -> None:
        with (
            contextlib.suppress(Unavailable),
            translate_errors("remove a volume, absent or in use"),
        ):
            self._engine.remove_volume(self.name)
