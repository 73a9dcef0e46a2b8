"""A sandbox's Python interpreter and the wheel tags that it supports."""

import json
import re
from typing import Any

from packaging import tags
from packaging.utils import canonicalize_name

_LEGACY_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class TargetPython:
    """The sandbox's interpreter, as described by `receiver.probe_venv`."""

    def __init__(self, probe: dict[str, Any]) -> None:
        self.probe = probe
        self.markers: dict[str, str] = probe["markers"]
        self.site: str = probe["site"]
        self.installed: dict[str, str] = {
            canonicalize_name(name): version for name, version in probe["installed"].items()
        }
        self.origins = {
            name: json.loads(origin) for name, origin in probe["origins"].items() if origin
        }
        self.version = self.markers["python_full_version"]
        self.platforms = _list_platform_tags(probe["platform"], probe["libc"])
        version = tuple(map(int, self.version.split(".")[:2]))
        name = self.markers["implementation_name"]
        self.implementation = tags.INTERPRETER_SHORT_NAMES.get(name, name)
        interpreter = f"{self.implementation}{version[0]}{version[1]}"
        self.cache_tag = f"{name}-{version[0]}{version[1]}"
        soabi = probe["soabi"].split("-")
        if name == "cpython":
            self.abi = f"cp{soabi[1]}"
            abi_tags = tags.cpython_tags(version, [self.abi], self.platforms)
        else:
            self.abi = "_".join(soabi[:2])
            abi_tags = tags.generic_tags(interpreter, [self.abi], self.platforms)
        self.tags = {*abi_tags, *tags.compatible_tags(version, interpreter, self.platforms)}

    def __str__(self) -> str:
        return f"Python {self.markers['python_version']} on {self.platforms[0]}"


def _list_platform_tags(platform: str, libc: str | None) -> list[str]:
    base_tag = re.sub(r"[-.]", "_", platform)
    if not base_tag.startswith("linux_"):
        return [base_tag]
    machine = base_tag.removeprefix("linux_")
    if libc is None:
        return [f"musllinux_1_2_{machine}", f"musllinux_1_1_{machine}", base_tag]
    names = []
    for minor in range(int(libc.split(".")[1]), 4, -1):
        names += [f"manylinux_2_{minor}", _LEGACY_MANYLINUX.get(minor)]
    return [*(f"{name}_{machine}" for name in names if name), base_tag]
