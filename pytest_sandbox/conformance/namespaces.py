"""Runs a command with a simulated external network and no route to a real one.

Usage: `python -m pytest_sandbox.conformance.namespaces pytest tests/test_conformance.py`

The command runs in a new network namespace ("near"), linked to a second one ("far") that simulates
other machines. Requires Linux, `unshare` and `ip`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_sandbox.conformance.host import Listener
from pytest_sandbox.conformance.outside import (
    HOST_ADDRESS,
    IPV6_ONLY,
    LINK_LOCAL,
    NAMES,
    NAMESERVER,
    PARTNER,
    PID_VARIABLE,
    PORTS,
    TRACKER,
)

_FAR_IPV4_ADDRESSES = (f"{address}/24" for address in (PARTNER, TRACKER, NAMESERVER, LINK_LOCAL))
_ADDRESSES = {
    "near": [f"{HOST_ADDRESS}/24", "169.254.7.1/24", "2001:db8::1/64 nodad"],
    "far": [*_FAR_IPV4_ADDRESSES, f"{IPV6_ONLY}/64 nodad"],
}


def _run_ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _configure_device(device: str) -> None:
    addresses = [entry.partition(" ") for entry in _ADDRESSES[device]]
    add_commands = (
        f"address add {address} dev {device} {flags}" for address, _, flags in addresses
    )
    _run_ip("link set lo up", *add_commands, f"link set {device} up")


def _run_far_namespace() -> int:
    _run_ip(f"link add far type veth peer name near netns {os.getppid()}")
    _configure_device("far")
    for port in PORTS:
        Listener(socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True))
    print(flush=True)
    sys.stdin.read()
    return 0


def _run_near_namespace(command: list[str]) -> int:
    hosts = "".join(f"{address} {name}\n" for name, address in NAMES.items())
    files = {
        "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n{hosts}",
        "resolv.conf": f"nameserver {NAMESERVER}\nsearch corp.test\n",
    }
    server_argv = ["unshare", "--net", sys.executable, "-m", __spec__.name, "--far"]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(server_argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far,
    ):
        if not (far.stdout and far.stdout.readline()):
            return 1
        _configure_device("near")
        for name, text in files.items():
            (path := Path(directory, name)).write_text(text)
            subprocess.run(["mount", "--bind", path, f"/etc/{name}"], check=True)
        return subprocess.call(command, env={**os.environ, PID_VARIABLE: str(far.pid)})


def main(arguments: list[str]) -> int:
    match arguments:
        case ["--far"]:
            return _run_far_namespace()
        case ["--near", *command]:
            return _run_near_namespace(command)
        case []:
            sys.exit(__doc__)
    unshare = ["unshare", "--net", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    return os.execvp(
        "unshare", [*unshare, sys.executable, "-m", __spec__.name, "--near", *arguments]
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
