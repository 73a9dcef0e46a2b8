"""Fakes the account, the host name and the kernel's release."""

import os
import platform
import socket
import sys
from typing import Any

from pytest_sandbox.simulation.environment import SimulatedEnvironment
from pytest_sandbox.simulation.in_process.patches import Patches

#: Profile variable -> its Windows equivalent.
_ON_WINDOWS = {"HOME": "USERPROFILE", "USER": "USERNAME"}


def adapt_to_platform(environment: SimulatedEnvironment) -> SimulatedEnvironment:
    """On Windows, express the user and host name as variables, since `pwd` does not exist."""
    if sys.platform != "win32":
        return environment
    env = {name.upper(): value for name, value in environment.env.items()}
    unset = [name.upper() for name in environment.unset]
    implied = {windows: env[posix] for posix, windows in _ON_WINDOWS.items() if posix in env}
    implied["COMPUTERNAME"] = environment.hostname
    implied = {name: value for name, value in implied.items() if name not in unset}
    return environment._replace(env=implied | env, unset=unset)


def patch_identity(environment: SimulatedEnvironment, patches: Patches) -> None:
    release = (
        environment.files.get("/proc/sys/kernel/osrelease", b"").decode(errors="replace").strip()
    )

    def get_uname(real: Any) -> os.uname_result:
        system, _, real_release, version, machine = real()
        return os.uname_result(
            (system, environment.hostname, release or real_release, version, machine)
        )

    patches.wrap_function(os, "uname", get_uname)
    patches.wrap_function(socket, "gethostname", lambda real: environment.hostname)
    patches.set_attribute(platform, "_uname_cache", None)
    patches.set_attribute(platform, "_platform_cache", {})
    if environment.user:
        patches.wrap_function(os, "getlogin", lambda real: environment.user)
    if environment.user and sys.platform != "win32":
        import pwd

        home = environment.env.get("HOME", f"/home/{environment.user}")
        account = pwd.struct_passwd(
            (environment.user, "x", os.getuid(), os.getgid(), "", home, "/bin/sh")
        )
        patches.wrap_function(
            pwd, "getpwuid", lambda real, uid: account if uid == os.getuid() else real(uid)
        )
        patches.wrap_function(
            pwd, "getpwnam", lambda real, name: account if name == environment.user else real(name)
        )
