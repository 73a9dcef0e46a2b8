"""Translates a policy into container settings."""

import contextlib
import copy
import getpass
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.paths import ensure_cache_directory, is_within
from pytest_sandbox.providers.docker.engine import LABEL, Engine, translate_errors
from pytest_sandbox.providers.docker.volumes import Volume
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.upload.receiver import DIR
from pytest_sandbox.workspace.upload.tree import UploadEntry

VENV = "/opt/pytest-sandbox/venv"
#: A directory with no permissions. The supervisor starts below it, in FILES, and leaves before any
#: test runs, so no test can reach the files from which later runs are built.
VAULT = "/opt/pytest-sandbox/vault"
FILES = f"{VAULT}/files"
HOME = "/home/sandbox"
#: Not /tmp itself, which may contain the project. Short, to leave room for unix socket paths.
TEMP = "/tmp/t"
SPARE_ROOT = "/project"
MAX_PROCESSES = 4096
_MAX_TMPFS_BYTES = 512 << 20
_PAGE = 4096
#: The size of a rootless engine's id range.
_MAPPED_IDS = 65536
NO_GPU = ("the Docker engine has no GPU", "install the NVIDIA Container Toolkit on its machine")
_SCRATCH = {"/tmp": "1777", "/var/tmp": "1777", HOME: "700"}
_NEEDED = (VENV, *_SCRATCH, "/etc", "/lib", "/lib64", "/usr/lib", "/usr/local/lib")
_KERNEL = ("/dev", "/proc", "/sys")
_NETWORK_CAPABILITIES = ("NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW")
_PROBE_MOUNT = f"/run/{LABEL}-witness"
_OTHER_DISK = "it does not share this machine's disk"


class User(NamedTuple):
    """The account that tests run as in a container."""

    uid: int
    gid: int
    name: str


def get_container_user(engine: Engine, *, owns_binds: bool) -> User:
    """Return the host's user where possible, so that file permissions behave as on the host."""
    uid, gid = (os.getuid(), os.getgid()) if hasattr(os, "getuid") else (1000, 1000)
    if owns_binds or max(uid, gid) >= _MAPPED_IDS:
        with translate_errors("describe itself"):
            options = " ".join(engine.info().get("SecurityOptions") or ())
        is_rootless, remaps = "name=rootless" in options, "name=userns" in options
        if owns_binds and is_rootless:  # container root maps to the host user
            uid = gid = 0
        elif owns_binds and remaps:
            raise _build_bind_error("it remaps users")
        elif is_rootless or remaps:
            uid = gid = 1000
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = ""
    usable = re.fullmatch(r"[\w.-]+", name, re.ASCII) and name != "root"
    return User(uid, gid if uid else 0, name if usable else "sandbox")


def can_mount_at(directory: str, search_path: str) -> bool:
    """Return True if a mount at `directory` hides nothing that the image needs."""
    covered = any(is_within(path, directory) for path in (*_NEEDED, *search_path.split(":")))
    reserved = any(is_within(directory, root) for root in (*_KERNEL, posixpath.dirname(VENV)))
    return directory.startswith("/") and not covered and not reserved


def can_encode_mount_path(engine: Engine, directory: str) -> bool:
    """Return False if Podman would misparse `directory` in its joined mount string."""
    return not (re.search('[,:"]', directory) and _is_podman(engine))


def _is_podman(engine: Engine) -> bool:
    with translate_errors("describe itself"):
        return "Podman" in str(engine.version().get("Components"))


def can_use_tmpfs(entries: Sequence[UploadEntry], policy: Policy) -> bool:
    """Return True if `entries` fit in tmpfs, which avoids a volume's slow flush on deletion."""
    capacity = min(_MAX_TMPFS_BYTES, policy.memory // 16 if policy.memory else _MAX_TMPFS_BYTES)
    return sum(entry.size + _PAGE for entry in entries) <= capacity


class Mounts:
    """The container's mounts. The root is read-only, so each uploaded tree needs one."""

    def __init__(
        self, roots: Sequence[UploadEntry], search_path: str, *, in_memory: bool, is_limited: bool
    ) -> None:
        """A tmpfs starts faster than a volume, but counts against the limit if `is_limited`."""
        on_disk = _SCRATCH if is_limited else ["/tmp"]
        self.list: list[dict[str, Any]] = [
            {"Type": "volume", "Target": path, "VolumeOptions": {"NoCopy": True}}
            for path in on_disk
        ]
        self.tmpfs = {
            directory: mode for directory, mode in _SCRATCH.items() if directory not in on_disk
        }
        #: A new volume has the engine's default permission bits.
        self.modes = {directory: int(_SCRATCH[directory], 8) for directory in on_disk}
        self.copies: list[str] = []
        #: Container path -> host path, for each bind mount.
        self.binds: dict[str, str] = {}
        directories = set()
        for root in roots:
            is_directory = root.kind == DIR
            directory = root.path if is_directory else posixpath.dirname(root.path)
            scratch = next((path for path in _SCRATCH if is_within(directory, path)), None)
            if directory == "/" or not can_mount_at(root.path, search_path):
                raise Unavailable(
                    f"{root.path} cannot be placed in a container without hiding the image's files",
                    "name a path further down, or use the native provider",
                )
            if directory not in self.copies and (is_directory or not scratch):
                self.copies.append(directory)
                if is_directory and in_memory:
                    self.tmpfs[directory] = "755"
                else:  # a single file is added to the image's own directory
                    options = {"NoCopy": is_directory}
                    self.list.append(
                        {"Type": "volume", "Target": directory, "VolumeOptions": options}
                    )
            directories.add(directory)
            while scratch and is_within(directory := posixpath.dirname(directory), scratch):
                directories.add(directory)
        #: The directories that the user must own, parents first.
        self.directories = [HOME, TEMP, *sorted(directories - _SCRATCH.keys())]

    def list_writable(self, user: User) -> list[str]:
        devices = ["/dev/shm", "/dev/mqueue", *([] if user.uid else ["/dev"])]
        return [*_SCRATCH, *devices, *self.copies]

    def add_store(self, volume: Volume) -> None:
        self.list.append(volume.build_mount(FILES))
        self.directories.append(".")

    def with_cached_copy(self, volume: Volume, root: str) -> "Mounts":
        """Return a copy of these mounts with `volume` mounted at `root`."""
        changed = copy.copy(self)
        changed.tmpfs = {
            directory: mode for directory, mode in self.tmpfs.items() if directory != root
        }
        others = (mount for mount in self.list if mount["Target"] != root)
        changed.list = [*others, volume.build_mount(root)]
        return changed

    def add_binds(self, paths: Sequence[str], search_path: str) -> None:
        """Bind-mount `paths`. The caller must run `verify_binds` once the container starts."""
        for path in paths:
            if not os.path.exists(path) or not can_mount_at(path, search_path):
                raise Unavailable(
                    f"{path} is missing, or would hide the image's files",
                    "create it or name a path further down, or use the native provider",
                )
            self.binds[path] = os.path.realpath(path)
        if not all(map(_can_hold_token, self.binds.values())):
            self.binds[_PROBE_MOUNT] = os.path.realpath(ensure_cache_directory("docker-witness"))
        self.list += (
            {"Type": "bind", "Source": source, "Target": target, "ReadOnly": target == _PROBE_MOUNT}
            for target, source in self.binds.items()
        )

    def verify_binds(self, are_files: Callable[[list[str]], bool]) -> None:
        """Check each bind mount with a token file. `are_files` tests paths in the container.

        A remote engine binds its own directory of the same name, and Podman creates a missing one,
        so a test's writes would be lost. If a bind cannot hold a token, as with a file, a probe
        directory is checked instead.
        """
        token = f".{LABEL}-{os.urandom(12).hex()}"
        expected = [target for target, source in self.binds.items() if os.path.isfile(source)]
        with contextlib.ExitStack() as stack:
            for target, source in self.binds.items():
                if _can_hold_token(source):
                    path = Path(source, token)
                    stack.callback(path.unlink, missing_ok=True)
                    try:
                        path.touch()
                    except OSError as error:
                        raise _build_bind_error(
                            f"{source} takes no file ({error.strerror})"
                        ) from None
                    expected.append(f"{target}/{token}")
            if not are_files(expected):
                raise _build_bind_error(_OTHER_DISK)


def _can_hold_token(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)


def build_host_config(engine: Engine, policy: Policy, mounts: Mounts, user: User) -> dict[str, Any]:
    config: dict[str, Any] = {
        "NetworkMode": "none",
        "ExtraHosts": ["sandbox:127.0.0.1"],
        "CapDrop": ["ALL"],
        # The supervisor needs these to set up the network and switch user. Tests have none.
        "CapAdd": [*_NETWORK_CAPABILITIES, *(["CHOWN", "SETGID", "SETUID"] if user.uid else [])],
        "SecurityOpt": ["no-new-privileges"],
        "ReadonlyRootfs": True,
        "Tmpfs": {path: f"rw,exec,mode={mode}" for path, mode in mounts.tmpfs.items()},
        "Mounts": mounts.list,
        "PidsLimit": MAX_PROCESSES,
        "ShmSize": 1 << 31,  # a maximum; the 64 MB default is too small for multiprocessing
    }
    if policy.memory:
        config["Memory"] = config["MemorySwap"] = policy.memory
    if policy.gpu:
        config["DeviceRequests"] = [_build_gpu_request(engine)]
    return config


def _build_gpu_request(engine: Engine) -> dict[str, Any]:
    if _is_podman(engine):  # Podman supports only the Container Device Interface
        return {"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}
    return {"Count": -1, "Capabilities": [["gpu"]]}


def explain_refusal(refusal: Unavailable, policy: Policy) -> Unavailable:
    """Restate the engine's refusal to create a container in terms of `policy`."""
    reason = refusal.reason.lower()
    if policy.gpu and any(word in reason for word in ("gpu", "nvidia")):
        return Unavailable(*NO_GPU)
    if any(
        fragment in reason
        for fragment in ("bind source path does not exist", "mounts denied", "volume mountpoint")
    ):
        return _build_bind_error(_OTHER_DISK)
    if policy.memory and "memory" in reason:
        return Unavailable(refusal.reason, "raise `memory`")
    return refusal


def _build_bind_error(reason: str) -> Unavailable:
    return Unavailable(
        f"the Docker engine cannot persist a `write` path outside the project, because {reason}",
        "write inside the project, or use a local engine or the native provider",
    )
