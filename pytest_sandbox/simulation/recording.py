"""Records the real machine as a profile that is safe to publish.

Every word is replaced unless a built-in profile contains it too, or its field names a product, a
version or a region.
"""

import json
import os
import random
import re
import socket
import stat
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from pytest_sandbox.detection import detect
from pytest_sandbox.detection.machine import OWN_MOUNT_POINTS, LocalMachine
from pytest_sandbox.detection.rules import RULES
from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.simulation import catalog, markers
from pytest_sandbox.simulation.paths import DMI_DIRECTORY
from pytest_sandbox.simulation.profile import FORMAT_VERSION

FILE_LIMIT = 1 << 14
_SECRET_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|COOKIE|SESSION|SIGNATURE|CERT|PRIVATE(?!_IP)|JWT"
    r"|DSN|CONNECTION|VCAP_SERVICES|DB_URL|DATABASE|_HEADER|_PAT$|_SAS|HOOK|PROXY",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"://[^/\s]*@|PRIVATE KEY|eyJ[\w-]+\.[\w-]+\.|(?i:password|token|key)=")
_PUBLIC_NAME = re.compile(r".*(REGION|REGION_NAME|ZONE|VERSION|PORT|MEMORY_(MB|SIZE)|RUNTIME)")
_DETECTION_SETTINGS = ("FORCE_PROVIDER", "DISABLE_PROVIDER_DETECTION")
_PUBLIC_DMI = "sys_vendor product_name product_version bios_vendor bios_version board_vendor"
_PRIVATE_DMI = "chassis_asset_tag board_asset_tag product_serial product_uuid"
_FILES = """/.dockerenv /.e2b /.fly/api /etc/cubesandbox-envd-ref /proc/1/cgroup /proc/1/comm
    /proc/1/environ /proc/cmdline /proc/gvisor/kernel_is_gvisor /proc/self/cgroup
    /proc/self/mountinfo /proc/sys/kernel/osrelease /proc/version /run/.containerenv /run/WSL
    /run/e2b/.E2B_SANDBOX /run/e2b/.E2B_SANDBOX_ID /run/e2b/.E2B_TEMPLATE_ID
    /run/host/container-manager /run/systemd/container /sys/hypervisor/type /sys/hypervisor/uuid
    /var/run/secrets/kubernetes.io/serviceaccount /var/colab/hostname /vercel/sandbox /home/daytona
    /var/run/secrets/kubernetes.io/serviceaccount/namespace ~/.daytona ./.replit ./replit.nix
    /opt/ml/config/processingjobconfig.json /opt/ml/input/config/resourceconfig.json
    /opt/ml/metadata/resource-metadata.json"""
_BOOT_ARGUMENTS = ("root=", "pci=", "reboot=", "agent.")
_KERNEL_WORDS = """blkio cls cpu cpuacct devices event freezer hugetlb misc net perf pids prio rdma
    besteffort burstable workdir work xfs btrfs gcc GNU Binutils UTC"""
_TOKEN_PATTERN = re.compile(r"(?P<address>(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?![\w.]))|[^\W_]+")


class Recording(NamedTuple):
    """A profile of this machine, and what was left out of it."""

    toml: str
    #: The variables and files that were omitted as likely secrets.
    left_out: list[str]


class Scrubber:
    """Replaces each word with a random one of the same format, consistently across calls."""

    def __init__(self) -> None:
        public = [path.read_text("utf-8") for path in Path(catalog.BUILT_IN).glob("*.toml")]
        public += [" ".join(rule.high + rule.medium + rule.unless) for rule in RULES]
        public.append(_KERNEL_WORDS)
        # Short numbers stay: they are the structure of cgroup and mount lines.
        self._public = set(re.findall(r"[^\W_]+", " ".join(public).lower().replace("\\n", " ")))
        self._public |= set(map(str, range(100)))
        self._replacements: dict[str, str] = {}
        self._random = random.Random(0)  # replacements are independent of the real values

    def __call__(self, text: str) -> str:
        return _TOKEN_PATTERN.sub(self._replace_token, text)

    def _replace_token(self, match: re.Match[str]) -> str:
        token = match[0]
        if token.lower() in self._public or token.startswith(("127.", "169.254.")):
            return token
        if token not in self._replacements:
            address = f"192.0.2.{len(self._replacements) % 254 + 1}"
            self._replacements[token] = address if match["address"] else self._generate_word(token)
        return self._replacements[token]

    def _generate_word(self, word: str) -> str:
        is_hex = all(letter in string.hexdigits for letter in word)
        result = word[:3] if is_hex and word[:3].lower() == "ec2" else ""  # how EC2's UUIDs start
        letters = "abcdef" if is_hex else string.ascii_lowercase
        for old in word[len(result) :]:
            choices = string.digits if old.isdigit() else letters
            new = self._random.choice(choices)
            result += new.upper() if old.isupper() else new
        return result


def record_profile(
    name: str, more_env: Sequence[str] = (), more_files: Sequence[str] = ()
) -> Recording:
    """Record the known markers, plus variables matching `more_env` and paths in `more_files`."""
    scrub, left_out = Scrubber(), []
    env = {}
    for variable, value in sorted(os.environ.items()):
        is_marker = markers.is_marker_variable(variable) and variable not in _DETECTION_SETTINGS
        if is_marker or any(fnmatch(variable, pattern) for pattern in more_env):
            if _SECRET_NAME.search(variable) or _SECRET_VALUE.search(value):
                left_out.append(variable)
            else:
                is_public = _PUBLIC_NAME.fullmatch(variable) and re.fullmatch(
                    r"[\w.-]{1,24}", value
                )
                env[variable] = value if is_public else scrub(value)
    if os.environ.get("HOME") == "/vercel":
        env["HOME"] = "/vercel"

    for path in more_files:
        if not os.path.exists(os.path.expanduser(path)):
            raise InvalidValueError(
                f"--file names {path}, which does not exist. Fix: correct the path."
            )
    files, dirs = {}, []
    for path in (*_FILES.split(), *map(_to_portable_path, more_files)):
        if os.path.isdir(os.path.expanduser(path)):
            dirs.append(path)
        elif (text := _read_relevant_text(path)) is not None:
            if _SECRET_NAME.search(os.path.basename(path)) or _SECRET_VALUE.search(text):
                left_out.append(path)
                text = ""
            files[path] = text if path == "/proc/sys/kernel/osrelease" else scrub(text)
    dmi = dict(_read_dmi(_PUBLIC_DMI)) | {
        field: scrub(text) for field, text in _read_dmi(_PRIVATE_DMI)
    }

    detection = detect()
    top_level: dict[str, object] = {
        "version": FORMAT_VERSION,
        "description": "Recorded from a real machine, with identifiers replaced",
        # Without a detected answer, the name is the best guess at what the user is recording.
        "provider": detection.provider if detection.provider != "unknown" else name,
        "hostname": re.sub(r"[^\w.-]|^\W", "x", scrub(socket.gethostname()) or "x")[:63],
        "dirs": dirs,
        "sources": ["pytest-sandbox record"],
    }
    if user := LocalMachine().get_lines("user")[0]:
        top_level["user"] = re.sub(r"[^\w.@-]|^\W", "x", scrub(user))[:32]
    # Extend the cloud's built-in profile instead of querying the metadata service.
    if clouds := [
        rule.name for rule in RULES if rule.kind == "cloud" and rule.name in detection.layers
    ]:
        top_level |= {"extends": clouds[:1], "without": [DMI_DIRECTORY], "inferred": ["extends"]}
    return Recording(
        "".join(_format_toml(top_level, {"env": env, "dmi": dmi, "files": files})), left_out
    )


def _to_portable_path(path: str) -> str:
    absolute, home = Path(os.path.abspath(os.path.expanduser(path))), Path.home()
    if not Path(path).anchor and not path.startswith("~"):
        return f"./{Path(os.path.normpath(path)).as_posix()}"
    in_home = absolute.is_relative_to(home) and home not in (absolute, home.parent)
    if in_home:
        return f"~/{absolute.relative_to(home).as_posix()}"
    return absolute.as_posix() if Path(path).drive else absolute.as_posix()[len(absolute.drive) :]


def _read_text(path: str) -> str | None:
    try:
        if not stat.S_ISREG(os.stat(path := os.path.expanduser(path)).st_mode):
            return ""
        with open(path, "rb") as file:
            return file.read(FILE_LIMIT << 6).decode("utf-8", "replace")
    except OSError:
        return None


def _read_relevant_text(path: str) -> str | None:
    text = _read_text(path)
    if text and path == "/proc/1/environ":
        return "".join(f"{item}\0" for item in text.split("\0") if item.startswith("container="))
    if text and path == "/proc/cmdline":
        return " ".join(word for word in text.split() if word.startswith(_BOOT_ARGUMENTS)) + "\n"
    if text and path == "/proc/self/mountinfo":
        mount_points = [[point] for point in OWN_MOUNT_POINTS]
        text = "".join(
            line for line in text.splitlines(True) if line.split(" ")[4:5] in mount_points
        )
    return "" if text and path in ("./.replit", "./replit.nix") else text and text[:FILE_LIMIT]


def _read_dmi(fields: str) -> Iterator[tuple[str, str]]:
    for field in fields.split():
        if (text := _read_text(f"{DMI_DIRECTORY}/{field}")) is not None:
            yield field, text.strip()


def _format_toml(
    top_level: Mapping[str, object], tables: Mapping[str, Mapping[str, str]]
) -> Iterable[str]:
    def format_literal(value: object) -> str:
        # JSON's strings and arrays are TOML's too, once DEL and lone surrogates are dealt with.
        text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
        return text.encode(errors="replace").decode()

    yield from (f"{key} = {format_literal(value)}\n" for key, value in top_level.items() if value)
    for title, table in tables.items():
        if table:
            yield f"\n[{title}]\n"
        for key, value in table.items():
            is_bare = re.fullmatch("[A-Za-z0-9_]+", key)
            yield f"{key if is_bare else format_literal(key)} = {format_literal(value)}\n"
