"""Confines on macOS, with a Seatbelt profile. It has not yet been run on a Mac."""

import os
import re
import socket
import subprocess
import sys

from pytest_sandbox.kernel import forks
from pytest_sandbox.providers.native.launcher import private_copy, process_tree, spawner
from pytest_sandbox.providers.native.launcher.spec import ScratchPaths, Spec, build_command

#: On macOS 27 netstat may list only its own sockets. nettop reads another kernel interface.
_SOCKET_LIST_COMMANDS = (
    ("/usr/sbin/netstat", "-an"),
    ("/usr/bin/nettop", "-n", "-x", "-L", "1", "-J", "state"),
)
_BASE = """\
(version 1)
(deny default)
(deny process-info*)
(allow process-fork process-exec pseudo-tty ipc-posix-sem ipc-posix-shm)
(allow signal process-info* (target same-sandbox))
(allow process-info-listpids)
; Resolving a path looks at each directory on the way, and the loader opens the root.
(allow file-read-metadata)
(allow file-read-data (literal "/"))
; Not all of kern: kern.procargs2 holds the variables of other processes.
(allow sysctl-read
  (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os")
  (sysctl-name-prefix "kern.max") (sysctl-name-prefix "sysctl.") (sysctl-name "vm.loadavg")
  (sysctl-name "kern.argmax") (sysctl-name "kern.boottime") (sysctl-name "kern.hostname")
  (sysctl-name "kern.ngroups") (sysctl-name "kern.usrstack64") (sysctl-name "kern.version"))
; ProcessPoolExecutor asks how many semaphores there may be.
(allow sysctl-read (sysctl-name-prefix "kern.sysv."))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/ptmx") (literal "/dev/dtracehelper") (subpath "/dev/fd"))
; Only the terminals that the sandbox itself opened carry the extension.
(allow file-read* file-write* file-ioctl
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
; Seatbelt can name no address but loopback as a whole.
(allow system-socket (socket-domain AF_UNIX) (socket-domain AF_INET) (socket-domain AF_INET6))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
(allow sysctl-read (sysctl-name-prefix "net.routetable."))"""
_NETWORK = """\
(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.networkd") (global-name "com.apple.trustd.agent"))"""


def prepare_process() -> None:
    pass


def run(spec: Spec, parent_death_fds: list[int]) -> None:
    text = build_profile(spec, _list_host_ports() if sys.platform == "darwin" else set())
    private_copy.create_copy(spec)
    with open(path := f"{spec.scratch}/profile.sb", "wb") as file:
        file.write(os.fsencode(text))
    argv = [spec.program, "-f", path, *build_command("seatbelt", (spec.scratch, spec.network))]
    forks.wait_for_exit(spawner.fork_and_run(os.execv, argv[0], argv))


def resume_launch(scratch: str, network: bool) -> None:
    private_copy.verify_confinement(scratch)
    view = "copy, shared loopback without the host's ports at the start"
    view += ", link-local addresses open" * network
    spawner.serve_requests([], [], view, startup=ScratchPaths(scratch, "").startup)
    process_tree.kill_descendants()


def build_profile(spec: Spec, ports_in_use: set[tuple[str, int]]) -> str:
    """Return the Seatbelt profile. The last matching rule wins, so deeper paths come later."""
    access = private_copy.AccessRules(spec)
    rules = {
        **dict.fromkeys(access.denied, "deny file-read*"),
        **dict.fromkeys(access.readable, "allow file-read* file-map-executable"),
        **dict.fromkeys(access.devices, "allow file-read* file-write-data file-ioctl"),
        # The network operations on a path are those of its unix sockets.
        **dict.fromkeys(access.writable, "allow file* network*"),
    }
    lines = [
        _BASE,
        *(f"({rule} (subpath {_quote_path(path)}))" for path, rule in sorted(rules.items())),
    ]
    if spec.network:
        lines.append(_NETWORK)
    for protocol, port in sorted(ports_in_use - {("tcp", allowed) for allowed in spec.host_ports}):
        lines.append(f'(deny network-outbound (remote {protocol} "localhost:{port:d}"))')
    return "\n".join(lines) + "\n"


def _list_host_ports() -> set[tuple[str, int]]:
    """Return the host's listening ports. A list counts only if it has our two probe sockets."""
    with socket.socket() as tcp_probe, socket.socket(type=socket.SOCK_DGRAM) as udp_probe:
        for probe in (tcp_probe, udp_probe):
            probe.bind(("127.0.0.1", 0))
        tcp_probe.listen()
        probe_ports = {("tcp", tcp_probe.getsockname()[1]), ("udp", udp_probe.getsockname()[1])}
        for arguments in _SOCKET_LIST_COMMANDS:
            try:
                result = subprocess.run(
                    arguments, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=30
                )
            except (OSError, subprocess.SubprocessError):
                continue
            if probe_ports <= (
                ports := parse_listening_ports(result.stdout.decode(errors="replace"))
            ):
                return ports - probe_ports
    raise OSError(
        "neither netstat nor nettop lists the sockets of other processes, so the host's loopback "
        "ports cannot be blocked"
    )


def parse_listening_ports(output: str) -> set[tuple[str, int]]:
    """Return the protocol and port of each row of `output` that has no peer.

    netstat prints `tcp46 0 0 *.80 *.* LISTEN`, and nettop prints `tcp4 *:80<->*:*,Listen,`.
    """
    pattern = r"(?m)(?:^|,)(tcp|udp)\d* +(?:\d+ +\d+ +)?\S*[.:](\d+)(?: +|<->)\*[.:]\*"
    return {(protocol, int(port)) for protocol, port in re.findall(pattern, output)}


def _quote_path(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'
