"""The simulated external network that `conformance.namespaces` provides."""

import os

#: The environment variable that holds the pid of a process in the far namespace.
PID_VARIABLE = "PYTEST_SANDBOX_OUTSIDE"
HOST_ADDRESS, NAMESERVER, LINK_LOCAL = "198.51.100.1", "198.51.100.53", "169.254.7.7"
PARTNER, TRACKER, IPV6_ONLY = "198.51.100.10", "198.51.100.11", "2001:db8::10"
NAMES = {
    "api.partner.test": PARTNER,
    "tracker.test": TRACKER,
    "six.partner.test": IPV6_ONLY,
    "own.partner.test": HOST_ADDRESS,
    "link.partner.test": LINK_LOCAL,
}
#: A `Listener` accepts connections on these ports at every far address.
PORTS = (80, 5432)


def is_present() -> bool:
    """Return True if this process runs in the simulated network, with no real route."""
    if PID_VARIABLE not in os.environ:
        return False
    with open("/proc/net/route") as routes:
        return {line.split()[0] for line in routes} == {"Iface", "near"}


def wrap_for_far_namespace(*command: str) -> list[str]:
    return ["nsenter", "--net", f"--target={os.environ[PID_VARIABLE]}", *command]
