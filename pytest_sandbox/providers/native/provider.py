"""The `native` provider, which tries each of the system's mechanisms in turn."""

import os
import sys
from typing import TYPE_CHECKING, cast

from pytest_sandbox.errors import InvalidValueError, SandboxError, Unavailable, suggest_choice
from pytest_sandbox.filesystem.removal import remove_tree
from pytest_sandbox.filesystem.scratch import ScratchDirectory, find_abandoned_directories
from pytest_sandbox.paths import (
    clean_temp_directories,
    ensure_cache_directory,
    list_temp_directories,
)
from pytest_sandbox.providers.native.launcher.spec import CACHED_COPIES
from pytest_sandbox.providers.protocol import Leftover, Provider, Request
from pytest_sandbox.routing.traits import BUILT_IN

if TYPE_CHECKING:
    from pytest_sandbox.providers.native.sandbox import NativeSandbox

_VARIABLE = "PYTEST_SANDBOX_NATIVE"
_ABANDONED = "scratch directory of a killed run"
_MECHANISMS = {"linux": ("namespaces", "bubblewrap", "landlock"), "darwin": ("seatbelt",)}
_FIX = (
    "allow user namespaces (on Ubuntu, `sysctl kernel.apparmor_restrict_unprivileged_userns=0`; "
    "in Docker, `--security-opt seccomp=unconfined --security-opt systempaths=unconfined "
    "--security-opt apparmor=unconfined`), or use another provider"
)


class NativeProvider(Provider):
    """Confines with the operating system's own mechanisms; nothing has to be installed."""

    traits = BUILT_IN["native"]

    def check(self, request: Request) -> str:
        """Start and stop a sandbox: the only reliable check, and it takes milliseconds."""
        sandbox = self.start(request)
        sandbox.stop()
        return sandbox.mechanism

    def start(self, request: Request) -> "NativeSandbox":
        mechanisms = _list_mechanisms()
        from pytest_sandbox.providers.native.connection import MechanismRefusedError

        if request.nesting and (parent := cast("NativeSandbox | None", request.nesting.parent)):
            try:
                return parent.start_nested(request, request.nesting.init_pid)
            except MechanismRefusedError as refusal:
                raise SandboxError(str(refusal)) from None
        reasons = []
        degraded: list[NativeSandbox] = []  # used only if no later mechanism starts
        try:
            for mechanism in mechanisms:
                try:
                    sandbox = _start_sandbox(mechanism, request)
                except MechanismRefusedError as refusal:
                    reasons.append(f"{mechanism}: {refusal}")
                    continue
                if not sandbox.is_degraded:
                    return sandbox
                degraded.append(sandbox)
            if degraded:
                return degraded.pop(0)
        finally:
            for sandbox in degraded:
                sandbox.stop()
        raise _describe_failure(reasons)

    def leftovers(self) -> list[Leftover]:
        """Return the scratch directories of killed runs and Landlock's idle project copies."""
        leftovers = [
            Leftover(directory.path, _ABANDONED, directory.project, in_use=False)
            for directory in find_abandoned_directories(list_temp_directories())
        ]
        if sys.platform == "linux":
            from pytest_sandbox.providers.native.launcher.cached_copy import read_project_path

            for name in sorted(os.listdir(directory := ensure_cache_directory(CACHED_COPIES))):
                project = read_project_path(f"{directory}/{name}")
                leftovers.append(Leftover(name, "kept copy", project, in_use=False))
        return leftovers

    def remove(self, leftover: Leftover) -> None:
        is_scratch = leftover.state == _ABANDONED
        path = (
            leftover.id if is_scratch else f"{ensure_cache_directory(CACHED_COPIES)}/{leftover.id}"
        )
        try:
            if not is_scratch:
                # Renamed first, so that no run acquires a partly removed copy.
                os.rename(path, renamed := f"{os.path.dirname(path)}/{os.urandom(8).hex()}")
                remove_tree(renamed)
            elif (scratch := ScratchDirectory(path)).lock_if_abandoned():
                scratch.remove()
        except FileNotFoundError:  # a run has just acquired it
            pass
        except OSError as error:
            raise SandboxError(f"cannot remove {path}: {error.strerror}") from None


def _start_sandbox(mechanism: str, request: Request) -> "NativeSandbox":
    from pytest_sandbox.providers.native.connection import Launcher

    # A simulated environment must be in effect before Python starts.
    launcher = Launcher(mechanism, may_fork=not request.policy.simulate)
    try:
        # Imported late, to overlap with the launcher's start-up.
        from pytest_sandbox.providers.native.sandbox import NativeSandbox

        clean_temp_directories()
        return NativeSandbox(launcher, mechanism, request)
    except BaseException:
        launcher.stop()
        raise


def _describe_failure(reasons: list[str]) -> Unavailable:
    from pytest_sandbox.detection.matching import Matcher

    fix = _FIX if sys.platform == "linux" else "use docker or a cloud provider"
    if any(layer.name == "gvisor" for layer in Matcher().match_layers()):
        reasons = ["the kernel is gVisor, which has neither mount_setattr nor Landlock", *reasons]
        fix = "use a container runtime other than gVisor (runsc), or use another provider"
    elif sys.platform == "linux":
        from pytest_sandbox.kernel.seccomp import LISTENER_EXISTS

        if any(LISTENER_EXISTS in reason for reason in reasons):
            fix = "run outside that listener (on WSL 2, set networkingMode=NAT in .wslconfig)"
    if os.environ.get(_VARIABLE):
        fix = f"unset {_VARIABLE}, or {fix}"
    return Unavailable("; ".join(reasons), fix)


def _list_mechanisms() -> tuple[str, ...]:
    known = _MECHANISMS.get(sys.platform, ())
    forced = os.environ.get(_VARIABLE)
    if forced == "off":
        raise Unavailable(f"{_VARIABLE} is off", f"unset {_VARIABLE}")
    if not known:
        raise Unavailable(
            f"it needs Linux or macOS, and this is {sys.platform}",
            "run under WSL 2" if sys.platform == "win32" else "use docker or a cloud provider",
        )
    if forced and forced not in known:
        raise InvalidValueError(
            f"{_VARIABLE} is {forced!r}. {suggest_choice(forced, (*known, 'off'))}"
        )
    return (forced,) if forced else known


PROVIDER = NativeProvider()
