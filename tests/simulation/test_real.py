"""Real simulation: unpatched programs in a native sandbox that simulates a profile.

The sandbox has a private network with no route out, so its 169.254.169.254 is the simulated
service.
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.providers.native import PROVIDER
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.policy import Overrides, Policy
from pytest_sandbox.simulation import catalog
from pytest_sandbox.workspace.project import find_project
from tests.prerequisites import require_condition

pytestmark = pytest.mark.sandbox(provider="host")

REPOSITORY = Path(__file__).parents[2]
NODE_DETECTORS = REPOSITORY / "fixtures/node_detectors"
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
PYTHON = object()
PYTHON_PROBE = """
import json, botocore.session, botocore.utils, cloud_detect, google.auth.transport.requests
from google.auth.compute_engine import _metadata
session = botocore.session.Session()
credentials = session.get_credentials()
print(json.dumps({
    "cloud-detect": cloud_detect.provider(),
    "region": botocore.utils.IMDSRegionProvider(session).provide(),
    "credentials": credentials and credentials.method,
    "ping": _metadata.ping(google.auth.transport.requests.Request(), retry_count=1),
}))
"""
CURL_PROBE = """
imds=http://169.254.169.254/latest
token=$(curl -sf -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' $imds/api/token)
curl -sf $imds/meta-data/placement/region && echo ' without a token'
curl -sf -H "X-aws-ec2-metadata-token: $token" $imds/meta-data/placement/region
curl -sf -H 'Metadata-Flavor: Google' metadata.google.internal/computeMetadata/v1/instance/name
true
"""


@pytest.fixture
def project():
    # Not tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@functools.cache
def find_unprivileged_python():
    """Return a Python that `nobody` can run, and its environment. This one may be under /root."""
    search_path = os.pathsep.join([sysconfig.get_path("purelib"), str(REPOSITORY)])
    for python, env in ((sys.executable, {}), ("/usr/bin/python3", {"PYTHONPATH": search_path})):
        command = [python, "-c", "import pytest_sandbox, google.auth.crypt, cloud_detect"]
        with contextlib.suppress(OSError):
            if subprocess.run(command, env=env, cwd="/", **NOBODY).returncode == 0:
                return python, env
    return require_condition(False, "a Python of our version that every user can run")


@pytest.fixture(params=["root", "ordinary"])
def run(request, project):
    """Runs `pytest-sandbox` or `pytest` in the project, as root or as an ordinary user."""
    python, env, account = sys.executable, {}, {}
    if request.param == "root":
        require_condition(os.geteuid() == 0, "root")
    elif os.geteuid() == 0:
        os.chown(project, NOBODY["user"], NOBODY["group"])
        (python, env), account = find_unprivileged_python(), NOBODY
    env = env | {"PATH": os.environ["PATH"], "HOME": "/nonexistent", "CI": "true"}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p sandbox"}

    def run(module, *arguments):
        command = [
            python,
            "-m",
            module,
            *(python if argument is PYTHON else argument for argument in arguments),
        ]
        result = subprocess.run(
            command, cwd=project, env=env, capture_output=True, text=True, **account
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run.env = env
    return run


def run_simulated(run, profile, *command):
    return run("pytest_sandbox", "run", "--simulate", profile, "--", *command)


@pytest.mark.parametrize(
    ("profile", "answers"),
    [
        ("aws", ["aws", "us-east-1", "iam-role", False]),
        ("gcp", ["gcp", None, None, True]),
        ("none", ["unknown", None, None, False]),
    ],
)
def test_python_detectors(run, profile, answers):
    detected = json.loads(run_simulated(run, profile, PYTHON, "-c", PYTHON_PROBE))
    assert list(detected.values()) == answers


@pytest.mark.parametrize(("profile", "output"), [("aws", "us-east-1"), ("gcp", "example-vm")])
def test_curl(run, profile, output):
    require_condition(shutil.which("curl"), "curl")
    assert run_simulated(run, profile, "sh", "-c", CURL_PROBE) == output


@pytest.mark.parametrize(
    ("profile", "is_docker", "provider"),
    [("docker", True, ""), ("vercel", False, "vercel"), ("none", False, "")],
)
def test_node_detectors(run, project, profile, is_docker, provider):
    require_condition(
        shutil.which("node") and (NODE_DETECTORS / "node_modules").is_dir(),
        "node, and `npm install --no-package-lock --prefix fixtures/node_detectors`",
    )
    shutil.copytree(NODE_DETECTORS, project, dirs_exist_ok=True)
    detected = json.loads(run_simulated(run, profile, "node", "ask.js"))
    assert detected == {"is-docker": is_docker, "std-env": provider}


def test_the_marker(run, project):
    (project / "pytest.ini").write_text("[pytest]\nsandbox_profiles = acme.toml\n")
    (project / "acme.toml").write_text("version = 1\nuser = 'acme'")
    (project / "test_it.py").write_text("""
import os, pytest, subprocess
from pytest_sandbox import detect

@pytest.mark.sandbox(simulate=("acme", "kubernetes", "gcp"))
def test_layers():
    assert detect(network=True).layers == ("kubernetes", "gcp")
    assert subprocess.check_output(["id", "-un"]) == b"acme\\n"

@pytest.mark.sandbox(simulate="e2b", scope="function")
def test_in_a_sandbox_of_its_own():
    assert detect().provider == "e2b"
""")
    assert "2 passed" in run("pytest", "-p", "no:cacheprovider")


@contextlib.contextmanager
def start_sandbox(project, policy):
    sandbox = PROVIDER.start(Request(find_project(str(project)), policy, env={}))
    try:
        yield sandbox
    finally:
        sandbox.stop()


def test_every_profile_is_detected_inside(project, monkeypatch, subtests):
    monkeypatch.chdir(project)
    code = """import os, sys, pytest_sandbox
missing = [path for path in sys.argv[1:] if not os.path.exists(os.path.expanduser(path))]
print(pytest_sandbox.detect(network=True).provider, *missing, end="")"""
    for name in catalog.list_names():
        with subtests.test(name):
            environment = catalog.load_environment([name])
            paths = [
                path
                for path in (*environment.dirs, *environment.files)
                if not path.startswith("/proc/")
            ]
            with start_sandbox(project, Policy(simulate=(name,))) as sandbox:
                command = [sandbox.python, "-c", code, *paths]
                process = sandbox.spawn(command, env={}, cwd=sandbox.root)
                assert process.stdout.read().decode() == environment.provider


READ_PROC_SELF = """
import os, subprocess, threading
from pathlib import Path

def show(path):
    print(Path(path).read_text().split(":/")[-1], end="", flush=True)

show("/proc/self/cgroup")
show(f"/proc/{os.getpid()}/cgroup")
thread = threading.Thread(target=show, args=["/proc/thread-self/cgroup"])
thread.start()
thread.join()
if not (child := os.fork()):
    show("/proc//self/./cgroup")
    os._exit(0)
os.waitpid(child, 0)
subprocess.run("cd /proc/self && tail -n 1 cgroup | cut -d / -f 2-", shell=True, env={})
subprocess.run(["grep", "-o", "docker/[c]ontainers", "/proc/self/mountinfo"])
print(os.readlink("/proc/self") == str(os.getpid()), "Name:" in open("/proc/self/status").read())
"""


@pytest.mark.parametrize("mechanism", ["namespaces", "bubblewrap"])
def test_proc_self_is_the_profiles_in_every_process(run, mechanism):
    require_condition(mechanism == "namespaces" or shutil.which("bwrap"), "bubblewrap")
    run.env["PYTEST_SANDBOX_NATIVE"] = mechanism
    lines = run_simulated(run, "docker-cgroup-v1", PYTHON, "-c", READ_PROC_SELF).splitlines()
    assert lines == [f"docker/{'0123456789abcdef' * 4}"] * 5 + ["docker/containers", "True True"]


OVERRIDES = """
import getpass, importlib.util, os, socket, subprocess, sys, urllib.request
from pathlib import Path
import pytest
from pytest_sandbox import detect

@pytest.mark.sandbox(
    simulate=("aws-lambda", "docker", "aws"),
    env={"AWS_REGION": "eu-north-1", "LAMBDA_TASK_ROOT": None, "TZ": None},
    files={
        "/etc/acme": b"\\xff", Path("~/note"): "é", "/sys": None, "/.dockerenv": None, "data": None,
        "/proc/self/cgroup": "0::/mine", "/proc/self/mountinfo": None,
    },
    dirs=["/srv/app"],
    user="acme",
    hostname="box",
)
def test_machine():
    assert (detect().layers, detect().metadata["region"]) == (("aws-lambda",), "eu-north-1")
    assert not {"LAMBDA_TASK_ROOT", "TZ"} & set(os.environ)
    read = subprocess.check_output("cat /etc/acme ~/note /proc/self/cgroup", shell=True)
    assert read == b"\\xff" + "é0::/mine".encode()
    assert [os.path.exists(it) for it in ("/sys", "data", "/srv/app")] == [False, False, True]
    pytest.raises(FileNotFoundError, open, "/proc/self/mountinfo")
    assert (getpass.getuser(), socket.gethostname()) == ("acme", "box")

@pytest.mark.sandbox(simulate="colab", modules="acme.sdk")
def test_modules():
    assert {"google.colab", "acme.sdk"} <= set(sys.modules)
    subprocess.run([sys.executable, "-c", "import google.colab, google.auth"], check=True)

@pytest.mark.parametrize("message", [
    pytest.param(message, marks=pytest.mark.sandbox(simulate=profile, metadata=fault))
    for profile in ("gcp", "none")
    for fault, message in (("error", "500"), ("refused", "refused"), ("timeout", "timed out"))
])
def test_faults(message):
    with pytest.raises(OSError, match=message):
        urllib.request.urlopen("http://169.254.169.254/", timeout=0.1 if "out" in message else 20)
"""


@pytest.mark.parametrize("flags", [[], ["--sandbox-provider=native"]], ids=["marked", "whole"])
def test_overrides_and_faults(run, project, flags):
    (project / "test_it.py").write_text(OVERRIDES)
    (project / "data").mkdir()
    (project / "data/.env").write_text("KEY=1")
    run.env["TZ"] = "UTC"
    assert "8 passed" in run("pytest", "-p", "no:cacheprovider", *flags)
    assert (project / "data/.env").exists()


def test_overrides_as_flags(run):
    flags = ["--simulate=none", "--files=/etc/acme=a=1", "--user=acme"]
    assert run("pytest_sandbox", "run", *flags, "sh", "-c", "id -un; cat /etc/acme") == "acme\na=1"


def test_a_simulated_file_behind_a_link_stays_off_the_host(project, tmp_path):
    exposed, elsewhere = tmp_path / "shown", tmp_path / "elsewhere"
    exposed.mkdir()
    elsewhere.mkdir()
    (exposed / "link").symlink_to(elsewhere)
    files = ((f"{exposed}/new", b""), (f"{exposed}/link/new", b"text"))
    policy = Policy(simulate=("none",), overrides=Overrides(files=files), read=(str(exposed),))
    with start_sandbox(project, policy) as sandbox:
        process = sandbox.spawn(["cat", files[1][0]], env={}, cwd=sandbox.root)
        assert (process.stdout.read(), os.listdir(elsewhere)) == (b"text", [])


@pytest.mark.parametrize("path", ["/etc/passwd/new", "/bin/sh/new", "/dev/fd/7"])
def test_a_file_that_cannot_be_made(project, path):
    policy = Policy(simulate=("none",), overrides=Overrides(files=((path, b""),)))
    with pytest.raises(InvalidValueError, match="cannot hold it"), start_sandbox(project, policy):
        pass
