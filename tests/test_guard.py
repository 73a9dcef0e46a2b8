import socket
import sys

import pytest


@pytest.mark.parametrize("host", ["192.0.2.1", "example.invalid"])
def test_the_guard_refuses_other_hosts(host, pytestconfig):
    if pytestconfig.getoption("live"):
        pytest.skip("--live lifts the guard")
    # Only the audit event is raised, so nothing could be sent even if the guard were broken.
    with socket.socket() as sock, pytest.raises(BaseException, match="only loopback"):
        sys.audit("socket.connect", sock, (host, 80))
