"""The operating system paths that a sandbox needs, and those that must be hidden."""

import os
import pwd
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.filesystem.mounts import is_memory_backed
from pytest_sandbox.filesystem.scratch import generate_scratch_path
from pytest_sandbox.filesystem.walk import list_entries
from pytest_sandbox.paths import is_within, list_temp_directories, read_text
from pytest_sandbox.providers.native.launcher.spec import DEV, DIRECTORY, LINK, PROC, Plan
from pytest_sandbox.simulation.spec import SimulationSpec

_LINUX = """/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /nix/store /gnu/store
    /run/current-system /home/linuxbrew/.linuxbrew /var/cache/fontconfig /var/lib/dpkg
    /sys/devices/system /sys/kernel/mm"""
_MACOS = """/usr /bin /sbin /etc /System/Library /System/Cryptexes /System/Volumes/Preboot
    /Library/Apple /Library/Developer /Library/Frameworks /opt/homebrew /opt/local /nix/store
    /var/db/dyld /var/db/timezone /var/select /Library/Preferences/com.apple.dt.Xcode.plist"""
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_SENSORS = ("power_supply", "hwmon", "thermal")
_GPU_DEVICES = ("nvidia", "dri", "kfd", "dxg", "accel")
# World-readable, but they often hold tokens.
_WORLD_READABLE_SECRETS = {"environment", "secrets", "boto.cfg", "auth.conf", "auth.conf.d"}
# With the network on, a test may need these to find a package index.
_INSTALLER_SETTINGS = ("pip.conf", "uv.toml", "npmrc", ".condarc")

KERNEL_DIRECTORIES: Plan = {
    "/proc": (PROC, b""),
    "/dev": (DEV, b""),
    "/dev/pts": (DIRECTORY, b""),
    "/dev/ptmx": (LINK, b"pts/ptmx"),
    "/dev/fd": (LINK, b"/proc/self/fd"),
    "/dev/stdin": (LINK, b"/proc/self/fd/0"),
    "/dev/stdout": (LINK, b"/proc/self/fd/1"),
    "/dev/stderr": (LINK, b"/proc/self/fd/2"),
}


def get_search_path(variable: str, *, relative: bool = False) -> list[str]:
    default = os.defpath if variable == "PATH" else ""
    entries = os.environ.get(variable, default).split(os.pathsep)
    return list(filter(None if relative else os.path.isabs, entries))


def choose_scratch_path(project: str, writable_paths: Iterable[str] = ()) -> str:
    """Return a path for a sandbox's scratch directory, on disk and short enough for sockets.

    It avoids `project` and `writable_paths`, where the sandbox could change its own set-up.
    """
    exposed = [project, *map(os.path.realpath, writable_paths)]

    def rank_directory(directory: str) -> tuple[bool, bool]:
        is_exposed = any(is_within(directory, path) for path in exposed)
        return is_exposed, is_memory_backed(os.stat(directory).st_dev)

    candidates = [path for path in list_temp_directories() if os.access(path, os.W_OK)]
    return generate_scratch_path(min(candidates or ["/tmp"], key=rank_directory))


def get_user_name() -> str:
    """Return the user's name, with a fallback for a uid without an account, as in containers."""
    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    named = os.environ.get("LOGNAME") or os.environ.get("USER") or ""
    return named if named.replace("-", "_").replace(".", "_").isidentifier() else "sandbox"


def is_program_directory(directory: str) -> bool:
    """Return True for system directories, such as a service account's home in /usr/sbin."""
    return directory in ("/usr", "/etc") or os.path.basename(directory) in ("bin", "sbin")


def iter_system_paths(*, network: bool) -> Iterator[str]:
    yield from (_MACOS if sys.platform == "darwin" else _LINUX).split()
    if sys.platform == "darwin":  # xcode-select can choose Xcode-beta.app or Xcode_16.4.app
        applications = list_entries("/Applications")
        yield from (entry.path for entry in applications if fnmatchcase(entry.name, "Xcode*.app"))
    for directory in get_search_path("PATH"):  # of /opt, only the packages in use
        if directory.startswith("/opt/") and directory.strip("/") != "opt":
            yield "/".join(os.path.normpath(directory).split("/")[:3])
    yield "/etc/localtime"
    yield from iter_sensor_paths()
    if network:
        yield "/etc/resolv.conf"  # often a link into /run


def iter_sensor_paths() -> Iterator[str]:
    """Yield the sysfs classes for batteries, temperatures and fans, and their device links."""
    for directory in filter(os.path.isdir, (f"/sys/class/{name}" for name in _SENSORS)):
        yield directory
        with suppress(OSError):
            yield from (entry.path for entry in list(os.scandir(directory)))


def list_sysfs_directories() -> list[str]:
    """Return the empty directories to create for network interfaces and the host's disks.

    psutil distinguishes a disk from a partition by its directory, whose contents would identify the
    host.
    """
    directories = ["/sys/class/net", "/sys/devices/virtual/net"]
    with suppress(OSError):
        directories += (entry.path for entry in list(os.scandir("/sys/block")))
    return directories


def iter_system_secrets() -> Iterator[str]:
    """Yield the sensitive paths in /etc: password hashes, host keys, service credentials."""
    directories = [os.path.realpath("/etc")]
    for directory in directories:
        try:
            for entry in list(os.scandir(directory)):
                if entry.is_symlink():
                    continue
                if entry.name in _WORLD_READABLE_SECRETS or not entry.stat().st_mode & stat.S_IROTH:
                    if os.access(entry, os.R_OK) or os.access(entry, os.X_OK):
                        yield entry.path
                elif entry.name in _INSTALLER_SETTINGS and _has_credentials(entry.path):
                    yield entry.path
                elif entry.is_dir():
                    directories.append(entry.path)
        except OSError:
            continue


def find_installer_secrets(prefix: str) -> list[str]:
    return [path for name in _INSTALLER_SETTINGS if _has_credentials(path := f"{prefix}/{name}")]


def _has_credentials(path: str) -> bool:
    text = read_text(path).lower()
    return any(sign in text for sign in ("@", "auth", "/t/"))


def list_devices(*, gpu: bool) -> list[str]:
    paths = [path for name in _DEVICES if os.path.exists(path := f"/dev/{name}")]
    if not gpu:
        return paths
    if gpus := [f"/dev/{name}" for name in os.listdir("/dev") if name.startswith(_GPU_DEVICES)]:
        return paths + gpus
    raise Unavailable(
        "this machine has no GPU device in /dev", "install the GPU's driver, or use a cloud"
    )


def is_device(path: str) -> bool:
    return stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFCHR, stat.S_IFBLK)


def build_identity_files(simulation: SimulationSpec, home: str, network: bool) -> dict[str, bytes]:
    """Return an /etc/passwd consistent with `home`, and host files with the host name."""
    uid = os.geteuid()
    name = simulation.user or get_user_name()
    users = [f"{name}:x:{uid}:{os.getegid()}::{home}:/bin/sh"]
    for line in read_text("/etc/passwd").splitlines():
        if line.split(":")[0] != name and line.split(":")[2:3] != [str(uid)]:
            users.append(line)
    lines = read_text("/etc/hosts").splitlines()
    hosts = [line for line in lines if network or line.startswith(("127.", "::1"))]
    hosts = hosts or ["127.0.0.1 localhost", "::1 localhost"]
    hosts += map(" ".join, (("127.0.0.1", simulation.hostname), *simulation.hosts))
    files = {"/etc/passwd": users, "/etc/hosts": hosts}
    if os.path.isfile("/etc/hostname"):
        files["/etc/hostname"] = [simulation.hostname]
    return {path: os.fsencode("\n".join(lines) + "\n") for path, lines in files.items()}
