"""Warnings for host sockets that grant a test much more access than the one service it needs."""

import re
from collections.abc import Iterable, Iterator

from pytest_sandbox.reporting.denials import Denial

_CONTROL = "gives the tests control of the host"
#: A pattern for a socket's path or for the variable that holds it, and what allowing it does.
_CONSEQUENCES = (
    (r"docker|podman|containerd|crio|libvirt|lxd|incus|colima", _CONTROL),
    (r"\bdbus|/bus$|/systemd/|/tmux", _CONTROL),
    (r"ssh.*agent|agent.*ssh|SSH_AUTH_SOCK|/ssh|gpg-agent", "lets the tests use your keys"),
    (r"/\.X11-unix", "lets the tests read that display's screen and keyboard, and type into it"),
)


def list_socket_warnings(denials: Iterable[Denial]) -> Iterator[str]:
    for denial in denials:
        is_socket = denial.noun == "socket" or denial.name == "/tmp/.X11-unix"
        matches = (text for pattern, text in _CONSEQUENCES if re.search(pattern, denial.name, re.I))
        if is_socket and (consequence := next(matches, None)):
            yield f"Warning: allowing {denial.name} {consequence}."
