"""Times suites that use loopback under Landlock, and a download from an allowed host.

python benchmarks/network.py [requests] [uvicorn] [django] [download] [--rounds N] [--directory DIR]

Everything is measured in namespaces with a made-up outside and no route to a real one. Docker is
included if PYTEST_SANDBOX_TEST_IMAGE names an image.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import REPOSITORY, ensure_venv, unpack_sdist
from real_suites import run_suite

from pytest_sandbox.conformance import outside

NATIVE = "--sandbox-provider=native"
#: The published suite if there is one, and what it needs.
SUITES = {
    "requests": ("requests==2.34.2", "PySocks pytest-httpbin==2.1.0 httpbin~=0.10.0 trustme"),
    "uvicorn": (
        "uvicorn==0.59.0",
        "a2wsgi cryptography httptools httpx2 pytest-codspeed pytest-mock pytest-xdist "
        "python-dotenv pyyaml trustme uvloop watchfiles websockets wsproto zttp",
    ),
    "django": (None, "django pytest-django"),
    "download": (None, ""),
}
PROJECTS = {
    "django": {
        "pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = site_settings\npythonpath = .\n",
        "site_settings.py": """
from django.http import HttpResponse
from django.urls import path
SECRET_KEY, ROOT_URLCONF, STATIC_URL = "x", __name__, "/static/"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
def users(request):
    from django.contrib.auth.models import User
    return HttpResponse(User.objects.count())
urlpatterns = [path("", users)]
""",
        "test_live.py": """
import pytest, urllib.request
@pytest.mark.parametrize("number", range(300))
def test_live_server(live_server, django_user_model, number):
    django_user_model.objects.create(username=f"user{number}")
    assert urllib.request.urlopen(live_server.url).read() == b"1"
""",
    },
    "download": {
        "pytest.ini": "",
        "test_download.py": """
import socket, time
def test_download():
    began, buffer, total = time.perf_counter(), bytearray(1 << 20), 0
    with socket.create_connection(("api.partner.test", 8000)) as link:
        while count := link.recv_into(buffer):
            total += count
    assert total == 10**9
    print(f"{1000 / (time.perf_counter() - began):.0f} MB/s")
""",
    },
}
SERVER = """
import socket
server, block = socket.create_server(("", 8000)), bytes(10**6)
print(flush=True)
while True:
    with server.accept()[0] as link:
        for _ in range(1000):
            link.sendall(block)
"""


def prepare_suite(directory, name):
    published, packages = SUITES[name]
    if published:
        tree = unpack_sdist(directory, published)
    else:
        (tree := directory / name).mkdir(exist_ok=True)
        for file, text in PROJECTS[name].items():
            (tree / file).write_text(text)
    installed = [*packages.split(), *(["-e", tree] if published else [])]
    ensure_venv(directory / f"venv-{name}", f"{REPOSITORY}[docker]", *installed)
    return tree


def compare_suite(python, tree, rounds):
    os.environ["PYTEST_SANDBOX_NATIVE"] = "landlock"
    serial = ["-n0"] * tree.name.startswith("uvicorn")
    runs = [
        [run_suite(python, tree, serial + flags) for flags in ([], [NATIVE])] for _ in range(rounds)
    ]
    plain, landlock = (statistics.median(run[side][2] for run in runs) for side in (0, 1))
    same = all(one[:2] == other[:2] for one, other in runs)
    print(
        f"{tree.name}: {runs[0][0][1].total()} tests, plain {plain:.1f} s, Landlock "
        f"{landlock:.1f} s, {landlock / plain:.2f}x: {'same' if same else 'DIFFERENT'}"
    )
    return same


def measure_download(python, tree, rounds):
    modes = {"plain": ["--no-sandbox"], "landlock": [NATIVE], "namespaces": [NATIVE]}
    if image := os.environ.get("PYTEST_SANDBOX_TEST_IMAGE"):
        modes["docker"] = ["--sandbox-provider=docker", f"--sandbox-image={image}"]
    speeds = {mode: [] for mode in modes}
    serve = outside.wrap_for_far_namespace(sys.executable, "-c", SERVER)
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        try:
            for mode in [*modes] * rounds:
                command = [python, "-m", "pytest", "-rP", "--sandbox-network=api.partner.test"]
                env = {**os.environ, "PYTEST_SANDBOX_NATIVE": mode if NATIVE in modes[mode] else ""}
                output = subprocess.check_output(
                    [*command, *modes[mode]], cwd=tree, env=env, text=True
                )
                speeds[mode].append(int(re.search(r"(\d+) MB/s", output)[1]))
        finally:
            server.kill()
    medians = {mode: statistics.median(samples) for mode, samples in speeds.items()}
    for mode, speed in medians.items():
        print(f"1 GB, {mode}: {speed:.0f} MB/s, {speed / medians['plain']:.2f} of plain")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="keep downloads and environments here")
    options = parser.parse_args()
    if outside.is_present():  # the second stage: `names` are the prepared trees
        # A withheld variable, such as REQUESTS_CA_BUNDLE, would be a denial.
        for name in [*os.environ]:
            if not name.startswith(("PATH", "HOME", "LANG", "DOCKER_", "PYTEST_SANDBOX_")):
                del os.environ[name]
        results = []
        for tree in map(Path, options.names):
            python = tree.parent / f"venv-{tree.name.partition('-')[0]}/bin/python"
            measure = measure_download if tree.name == "download" else compare_suite
            results.append(measure(python, tree, options.rounds))
        return 0 if all(results) else 1
    if unknown := set(options.names) - set(SUITES):
        parser.error(f"unknown name: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        directory = (options.directory or Path(temporary)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        trees = [prepare_suite(directory, name) for name in options.names or SUITES]
        isolated = [sys.executable, "-m", "pytest_sandbox.conformance.namespaces", sys.executable]
        return subprocess.call([*isolated, __file__, f"--rounds={options.rounds}", *trees])


if __name__ == "__main__":
    sys.exit(main())
