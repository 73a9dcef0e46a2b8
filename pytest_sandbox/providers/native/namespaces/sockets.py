"""Opens the sockets in a private network namespace that are passed to the host."""

from pytest_sandbox.kernel import capture, loopback
from pytest_sandbox.network.resolver_files import read_nameservers


def open_host_sockets(addresses: list[tuple[str, int]], reaches_outside: bool | None) -> list[int]:
    """Return listener and capture fds. Call after the root change, to read its resolv.conf."""
    descriptors = loopback.open_listeners(addresses)
    try:
        if reaches_outside is not None:
            descriptors += [
                sock.detach() for sock in capture.start(read_nameservers(), reaches_outside)
            ]
    except OSError:  # the host declines a policy that requires capture sockets
        pass
    return descriptors
