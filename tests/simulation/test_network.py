"""Every HTTP client reaches the same simulated services, and no other host."""

import asyncio
import http.server
import socket
import threading
import urllib.error
import urllib.request

import aiohttp
import httpx
import pytest
import requests
import respx
import urllib3

from pytest_sandbox import simulate

IMDS = "http://169.254.169.254"
GOOGLE = "http://metadata.google.internal/computeMetadata/v1"
FLAVOR = {"Metadata-Flavor": "Google"}
AZURE = {"Metadata": "true"}
TTL = "X-aws-ec2-metadata-token-ttl-seconds"
TOKEN = "X-aws-ec2-metadata-token"


def get_with_httpx(url, headers, timeout):
    reply = httpx.get(url, headers=headers, timeout=timeout, verify=False)
    return reply.status_code, reply.text


async def get_with_async_httpx(url, headers, timeout):
    async with httpx.AsyncClient(verify=False) as client:
        reply = await client.get(url, headers=headers, timeout=timeout)
    return reply.status_code, reply.text


def get_with_requests(url, headers, timeout):
    reply = requests.get(url, headers=headers, timeout=timeout)
    return reply.status_code, reply.text


def get_with_urllib3(url, headers, timeout):
    reply = urllib3.request("GET", url, headers=headers, timeout=timeout, retries=False)
    return reply.status, reply.data.decode()


def get_with_urllib(url, headers, timeout):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, None, headers), None, timeout)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


async def get_with_aiohttp(url, headers, timeout):
    session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout))
    async with session, session.get(url, headers=headers) as reply:
        return reply.status, await reply.text()


#: Each client, with its exceptions for a refused connection and for a timeout.
CLIENTS = {
    get_with_httpx: (httpx.ConnectError, httpx.TimeoutException),
    get_with_async_httpx: (httpx.ConnectError, httpx.TimeoutException),
    get_with_requests: (requests.ConnectionError, requests.Timeout),
    get_with_urllib3: (urllib3.exceptions.NewConnectionError, urllib3.exceptions.ReadTimeoutError),
    get_with_urllib: (urllib.error.URLError, TimeoutError),
    get_with_aiohttp: (aiohttp.ClientConnectorError, TimeoutError),
}


@pytest.fixture(params=CLIENTS)
def get(request):
    def get(url, headers=FLAVOR, timeout=20):
        result = request.param(url, headers, timeout)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    get.refused, get.timed_out = CLIENTS[request.param]
    return get


def test_the_service_answers_and_calls_are_recorded(fake_provider, get, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid")
    simulation = fake_provider("gcp")
    assert get(f"{GOOGLE}/project/project-id") == (200, "example-project")
    assert get(f"{GOOGLE}/instance/id?alt=text", headers={})[0] == 403
    assert [str(request.url) for request in simulation.requests] == [
        f"{GOOGLE}/project/project-id",
        f"{GOOGLE}/instance/id?alt=text",
    ]


def test_a_users_route_comes_first(fake_provider, get):
    route = fake_provider("gcp").router.get(f"{GOOGLE}/instance/name").respond(418, text="tea")
    assert get(f"{GOOGLE}/instance/name") == (418, "tea")
    assert get(f"{GOOGLE}/project/project-id")[0] == 200
    assert route.call_count == 1


@pytest.mark.parametrize(
    "url", [GOOGLE, "http://100.100.100.200/", "https://example.invalid/", f"{IMDS}:8080/"]
)
def test_everything_else_is_refused(fake_provider, get, url):
    simulation = fake_provider("aws")
    with pytest.raises(get.refused):
        get(url)
    assert simulation.refused[0][0] == httpx.URL(url).host


def test_faults(fake_provider, get):
    fake_provider("gcp", metadata="error")
    assert get(GOOGLE)[0] == 500
    fake_provider("gcp", metadata="refused")
    with pytest.raises(get.refused):
        get(GOOGLE)
    fake_provider("gcp", metadata="timeout")
    with pytest.raises(get.timed_out):
        get(GOOGLE, timeout=0.2)


def test_a_fault_on_a_machine_with_no_service(fake_provider):
    fake_provider("none", metadata="timeout")
    with pytest.raises(requests.Timeout):
        requests.get(IMDS, timeout=0.01)


def test_the_tests_own_server_is_reached(fake_provider, get):
    simulation = fake_provider("aws")
    simulation.router.get("http://unused.invalid/")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        assert get(f"http://localhost:{server.server_port}/")[0] == 501
        thread.join()
    assert simulation.requests == []


def test_datagrams_and_look_ups_stay_in(fake_provider):
    fake_provider("gcp")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        with pytest.raises(ConnectionRefusedError):
            sender.sendto(b"", ("192.0.2.1", 53))
        if hasattr(sender, "sendmsg"):  # not on Windows
            with pytest.raises(ConnectionRefusedError):
                sender.sendmsg([b""], [], 0, ("192.0.2.1", 53))
    with pytest.raises(socket.gaierror):
        socket.gethostbyname("example.invalid")
    assert socket.gethostbyname("Metadata.Google.Internal.") == "169.254.169.254"
    assert socket.getfqdn() == "example-vm"


@pytest.mark.parametrize("function_name", ["getproxies_registry", "getproxies_macosx_sysconf"])
def test_the_systems_own_proxy_is_gone(fake_provider, monkeypatch, function_name):
    proxies = {"http": "http://proxy.invalid"}
    monkeypatch.setattr(urllib.request, function_name, lambda: proxies, raising=False)
    fake_provider("none")
    assert getattr(urllib.request, function_name)() == {}


def test_httpx_takes_routes_for_any_host(fake_provider):
    simulation = fake_provider("gcp", metadata="timeout")
    simulation.router.get("https://api.invalid/").respond(204)
    assert (
        get_with_httpx("https://api.invalid/", {}, 5)[0]
        == simulation.router.calls[0].response.status_code
    )
    with pytest.raises(httpx.ConnectError):
        get_with_httpx("https://other.invalid/", {}, 5)
    with pytest.raises(httpx.TimeoutException):
        asyncio.run(get_with_async_httpx(GOOGLE, {}, 0.01))


def test_with_other_respx_routers(fake_provider, respx_mock):
    respx_mock.get("https://earlier.invalid/").respond(201)
    fake_provider("gcp")
    with respx.mock(base_url="https://later.invalid") as later:
        later.get("/").respond(202)
        urls = ("https://earlier.invalid/", "https://later.invalid/", GOOGLE)
        assert [get_with_httpx(url, FLAVOR, 5)[0] for url in urls] == [201, 202, 200]


def test_no_thread_is_left_waiting():
    before = set(threading.enumerate())
    with simulate("aws", metadata="timeout"), socket.create_connection((IMDS[7:], 80)) as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("profile", "method", "path", "headers", "status"),
    [
        ("aws", "GET", "/latest/meta-data/", {}, 401),
        ("aws", "PUT", "/latest/api/token", {TTL: "21600"}, 200),
        ("aws", "PUT", "/latest/api/token", {TTL: "21601"}, 400),
        ("aws", "PUT", "/latest/api/token", {}, 400),
        ("aws", "PUT", "/latest/api/token", {TTL: "1", "X-Forwarded-For": "a"}, 403),
        ("aws", "PUT", "/2021-07-15/api/token", {TTL: "1"}, 403),
        ("aws-imdsv1", "GET", "/2021-07-15/meta-data/ami-id", {}, 200),
        ("aws-imdsv1", "GET", "/latest/meta-data/ami-id", {TOKEN: "made-up"}, 401),
        ("aws-imdsv1", "GET", "/latest/meta-data/nothing", {}, 404),
        ("e2b", "PUT", "/latest/api/token", {TTL: "1"}, 200),
        ("gcp", "GET", "/", {}, 200),
        ("gcp", "GET", "/computeMetadata/v1/nothing", FLAVOR, 404),
        ("azure", "GET", "/metadata/instance?api-version=2021-02-01", {}, 400),
        ("azure", "GET", "/metadata/instance", AZURE, 400),
        ("azure", "GET", "/metadata/instance/compute/vmId?api-version=2021-02-01", AZURE, 400),
        (
            "azure",
            "GET",
            "/metadata/instance/compute/zone?api-version=2021-02-01&format=text",
            AZURE,
            200,
        ),
        ("oracle", "GET", "/opc/v2/instance/", {}, 401),
        ("oracle", "GET", "/opc/v1/instance/shape", {}, 200),
        ("hetzner", "GET", "/latest/meta-data/", {}, 200),
    ],
)
def test_protocols(fake_provider, profile, method, path, headers, status):
    fake_provider(profile)
    assert requests.request(method, IMDS + path, headers=headers).status_code == status


def test_a_token_expires(fake_provider, monkeypatch):
    fake_provider("aws")
    headers = {TOKEN: requests.put(f"{IMDS}/latest/api/token", headers={TTL: "600"}).text}
    assert "placement/" in requests.get(f"{IMDS}/latest/meta-data/", headers=headers).text.split()
    monkeypatch.setattr("time.time", lambda: 2.0**33)
    assert requests.get(f"{IMDS}/latest/meta-data/", headers=headers).status_code == 401


@pytest.mark.parametrize(
    ("profile", "url", "headers"),
    [
        ("azure", f"{IMDS}/metadata/identity/oauth2/token", AZURE),
        ("azure-functions", "http://169.254.130.3:8081/msi/token", {"X-IDENTITY-HEADER": "a"}),
    ],
)
def test_an_azure_token_is_for_the_requested_resource(fake_provider, profile, url, headers):
    fake_provider(profile)
    query = {"api-version": "2019-08-01", "resource": "https://vault.azure.net"}
    assert requests.get(url, query, headers=headers).json()["resource"] == query["resource"]
    assert requests.get(url, query).status_code in (400, 401)
    assert requests.get(url, query | {"resource": ""}, headers=headers).status_code == 400


def test_a_google_id_token_needs_an_audience_and_an_account(fake_provider):
    fake_provider("gcp")
    paths = ("default/identity?audience=a", "default/identity", "nobody/identity?audience=a")
    urls = (f"{GOOGLE}/instance/service-accounts/{path}" for path in paths)
    assert [requests.get(url, headers=FLAVOR).status_code for url in urls] == [200, 400, 404]


@pytest.mark.parametrize("host", ["10.96.0.1", "kubernetes.default.svc"])
def test_the_pods_ca_vouches_for_the_api_server(fake_provider, host):
    simulation = fake_provider("kubernetes", "gcp", metadata="refused")
    ca = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"
    url, bearer = f"https://{host}/version", {"Authorization": "Bearer simulated-token"}
    assert requests.get(url, headers=bearer, verify=ca).json()["major"] == "1"
    assert str(simulation.requests[0].url) == url
    assert requests.get(url, verify=ca).json()["reason"] == "Unauthorized"
    assert requests.get(f"{url}s", headers=bearer, verify=ca).json()["reason"] == "NotFound"
    with pytest.raises(requests.exceptions.SSLError):
        requests.get(url, headers=bearer)
