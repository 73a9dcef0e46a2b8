"""Reads the sources that detection rules test. No file can make it raise or block."""

import os
import stat

DMI_DIRECTORY = "/sys/class/dmi/id/"
READ_LIMIT = 1 << 20
LINE_LIMIT = 256
#: A host lists its containers' mounts too, so only these mount points describe this process.
OWN_MOUNT_POINTS = ("/", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf")


class LocalMachine:
    """A cached view of this machine: each source is read at most once."""

    def __init__(self) -> None:
        self._cache: dict[str, list[str]] = {}

    def get_lines(self, source: str) -> list[str]:
        """Return the lines of `source`: [] if it is absent, [""] if it has no readable content."""
        if source not in self._cache:
            self._cache[source] = self._read_source(source)[:LINE_LIMIT]
        return self._cache[source]

    def _read_source(self, source: str) -> list[str]:
        if source.startswith("$"):
            value = os.environ.get(source[1:], "").strip()
            return [value] if value else []
        if source.startswith("empty:$"):
            return [] if os.environ.get(source[7:], "unset").strip() else [""]
        if source.startswith("dmi:"):
            return [line for line in _read_lines(DMI_DIRECTORY + source[4:]) if line]
        if source.startswith("host:"):
            return [_parse_host(url) for url in self.get_lines(source[5:])]
        if source == "user":
            return _read_user_name()
        if source == "cgroup":
            return _read_lines("/proc/1/cgroup") + _read_lines("/proc/self/cgroup")
        if source == "mounts":
            return [line for line in _read_lines("/proc/self/mountinfo") if _is_own_mount(line)]
        if source == "manager":
            init_variables = [
                line for line in _read_lines("/proc/1/environ") if line.startswith("container=")
            ]
            named = _read_lines("/run/host/container-manager") + _read_lines(
                "/run/systemd/container"
            )
            return named + [line.partition("=")[2] for line in init_variables]
        return _read_lines(source)


def _read_lines(path: str) -> list[str]:
    try:
        path = os.path.expanduser(path)
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return []
    if not stat.S_ISREG(mode):  # opening a pipe or a device can block
        return [""]
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            text = (file.read(READ_LIMIT) or b"").decode("utf-8", "replace")
    except OSError:
        return [""]
    return [line.strip() for line in text.replace("\0", "\n").strip().split("\n")]


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_own_mount(line: str) -> bool:
    fields = line.split(" ", 5)
    return len(fields) > 5 and fields[4] in OWN_MOUNT_POINTS


def _parse_host(url: str) -> str:
    authority = url.split("://", 1)[-1]
    for end in "/?#":
        authority = authority.partition(end)[0]
    return authority.rpartition("@")[2].partition(":")[0]


def _read_user_name() -> list[str]:
    try:
        import pwd

        return [pwd.getpwuid(os.getuid()).pw_name]
    except (ImportError, KeyError, OSError):  # Windows, or a uid with no passwd entry
        return [os.environ.get("USER") or os.environ.get("USERNAME") or ""]
