"""Keeps the test suite off every network but loopback, and away from real accounts."""

import ipaddress
import itertools
import os
import socket
import sys

import pytest

pytest_plugins = ["pytester"]
# tests/examples has its own dependency group, and is collected only when it is named.
collect_ignore = ["fixtures", "benchmarks", "tests/examples"]
if sys.platform == "win32":
    collect_ignore.append("tests/simulation/test_real.py")  # it needs the native provider

PROVIDER_PREFIXES = ("E2B_", "DAYTONA_", "CUBE_", "SANDBOX_", "ENABLE_SANDBOX")
SDK_URLS = (
    "E2B_API_URL",
    "E2B_SANDBOX_URL",
    "DAYTONA_API_URL",
    "DAYTONA_V0_API_URL",
    "DAYTONA_V2_API_URL",
    "CUBE_API_URL",
)
CLOSED_PORT = "http://127.0.0.1:9"


class NonLoopbackAccess(BaseException):
    """Not an Exception, so that no retry loop or probe can swallow it."""


def is_network_simulated():
    from pytest_sandbox.conformance.outside import is_present

    return is_present()


def is_local(host):
    if isinstance(host, bytes):
        host = host.decode()
    if "PYTEST_SANDBOX_OUTSIDE" in os.environ and is_network_simulated():
        return True
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        address = arguments[1]
        is_internet = arguments[0].family in (socket.AF_INET, socket.AF_INET6)
        host = address[0] if is_internet and address else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if not is_local(host):
        raise NonLoopbackAccess(f"a test tried to reach {host!r}; only loopback is allowed")


def patch_proactor():
    """On Windows, asyncio connects and sends without raising an audit event."""
    from asyncio.windows_events import IocpProactor

    real_connect, real_sendto = IocpProactor.connect, IocpProactor.sendto

    def check_connect(self, conn, address):
        refuse_other_hosts("socket.connect", (conn, address))
        return real_connect(self, conn, address)

    def check_sendto(self, conn, buf, flags=0, addr=None):
        refuse_other_hosts("socket.sendto", (conn, addr))
        return real_sendto(self, conn, buf, flags, addr)

    IocpProactor.connect, IocpProactor.sendto = check_connect, check_sendto


def pytest_addoption(parser):
    parser.addoption("--on", default="native", help="the provider that tests/runner uses")
    parser.addoption(
        "--skip-repeats",
        action="store_true",
        help="deselect the tests whose result depends on neither --on nor PYTEST_SANDBOX_NATIVE",
    )
    parser.addoption(
        "--live", action="store_true", help="also test the cloud providers whose keys are set"
    )


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Add two workers to `-n auto`, to use the CPU while tests wait for timeouts and servers."""
    worker_count = yield
    return worker_count if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS") else worker_count + 2


def pytest_collection_modifyitems(config, items):
    is_native = config.getoption("on") == "native"

    def is_repeat(item):
        has_own_mechanism = is_native and item.get_closest_marker("own_mechanism")
        return has_own_mechanism or "provider" not in item.fixturenames

    if config.getoption("skip_repeats"):
        config.hook.pytest_deselected(items=[*filter(is_repeat, items)])
        items[:] = itertools.filterfalse(is_repeat, items)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "own_mechanism: sets PYTEST_SANDBOX_NATIVE itself, or starts no native sandbox"
    )
    has_cluster = "PYTEST_SANDBOX_TEST_NAMESPACE" in os.environ
    if config.getoption("on") == "kubernetes" and not has_cluster:
        raise pytest.UsageError("--on=kubernetes needs a cluster: use `.ci/kubernetes.sh run`")
    if config.getoption("live"):
        return
    sys.addaudithook(refuse_other_hosts)
    if sys.platform == "win32":
        patch_proactor()
    # The audit hook sees neither subprocesses nor SDKs that do their HTTP in Rust.
    for name in [name for name in os.environ if name.startswith(PROVIDER_PREFIXES)]:
        del os.environ[name]
    os.environ.update(dict.fromkeys(SDK_URLS, CLOSED_PORT), CUBE_PROXY_NODE_IP="127.0.0.1")
    if not has_cluster:
        os.environ["KUBECONFIG"] = os.devnull


@pytest.fixture(scope="session")
def create_cache(tmp_path_factory, request):
    """Creates a value for XDG_CACHE_HOME that is empty except for the digests of files.

    All caches and xdist workers share those, so that the installed packages are hashed once.
    """
    base = tmp_path_factory.getbasetemp()
    digests = (base.parent if hasattr(request.config, "workerinput") else base) / "digests"
    digests.mkdir(exist_ok=True)

    def create_directory():
        cache = tmp_path_factory.mktemp("cache")
        (cache / "pytest-sandbox").mkdir(mode=0o700)
        if sys.platform != "win32":  # where a symlink needs a privilege
            (cache / "pytest-sandbox/contents-v1").symlink_to(digests)
        return str(cache)

    return create_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(create_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", create_cache())
        yield


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Its runs load only this plugin. The other installed ones take seconds to import."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p sandbox")
    return pytester
