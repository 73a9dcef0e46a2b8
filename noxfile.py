"""A bare `nox` needs no daemon and no key. Slow or paid sessions run only when selected."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import nox

# So that nox alone has to be installed.
sys.path.insert(0, os.path.dirname(__file__))

from pytest_sandbox.nox import add_sessions

PYPROJECT = nox.project.load_toml("pyproject.toml")
OLDEST_PYTEST = "pytest==8.4.0"
CLICK = "click==8.5.1"
#: Each mock server's provider and SDK. CubeSandbox's checks requests against E2B's models.
STANDINS = {
    "e2b": ("e2b", "e2b"),
    "daytona": ("daytona", "daytona>=2"),
    "daytona-0": ("daytona", "daytona<1"),
    "cubesandbox": ("cubesandbox", "e2b"),
}
#: Our tests that start no sandbox themselves, and so can run in any.
PORTABLE_TESTS = [
    "tests/routing",
    "tests/reporting/test_formats.py",
    "tests/commands/test_matrix.py",
]
#: The runner's tests for a further provider or mechanism. `tests` has run the others.
RUNNER_TESTS = ["tests/runner", "--skip-repeats"]
#: Work stealing keeps every worker busy until the end.
PARALLEL_PYTEST = ["pytest", "-n", "auto", "--dist=worksteal"]
PODMANS = ["4", "5", "4-rootless", "5-rootless"]
KERNELS = ["amd64-6.12", "amd64-6.1", "arm64-6.12", "arm64-6.1"]
#: The sessions with these tags define CI. `.ci/run` runs the two groups concurrently, because
#: the first keeps every core busy and the second mostly waits for servers.
CI_PARALLEL, CI_SERIAL = ["ci", "ci-parallel"], ["ci", "ci-serial"]
EXAMPLE_PYTHON = os.environ.get("EXAMPLE_PYTHON")
WINDOWS_TESTS = ["tests/windows", "tests/detection", "tests/simulation"]


def install_group(session, group, *more):
    session.install("-e", ".[all]", *nox.project.dependency_groups(PYPROJECT, group), *more)


@nox.session(tags=CI_SERIAL)
def lint(session):
    """Check style with ruff."""
    session.install("ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(tags=CI_SERIAL)
def types(session):
    """Check types with mypy, and the layers with import-linter."""
    install_group(session, "lint", "coverage")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session(tags=CI_PARALLEL)
def tests(session):
    """Run the test suite. Its Docker tests need PYTEST_SANDBOX_TEST_IMAGE."""
    install_group(session, "test")
    session.run(*PARALLEL_PYTEST, *session.posargs)


@nox.session(default=False, tags=CI_PARALLEL)
def landlock(session):
    """Run the runner's tests under Landlock, the mechanism of machines without namespaces."""
    install_group(session, "test")
    env = {"PYTEST_SANDBOX_NATIVE": "landlock"}
    session.run(*PARALLEL_PYTEST, *(session.posargs or RUNNER_TESTS), env=env)


# A virtual environment of its own, because each run checks every installed file for changes.
@nox.session(default=False, tags=CI_PARALLEL, venv_backend="venv")
def docker(session):
    """Run the runner's tests on Docker, with the image in PYTEST_SANDBOX_TEST_IMAGE."""
    groups = nox.project.dependency_groups(PYPROJECT, "runner", "integrations")
    session.install("-e", ".[docker,simulate]", *groups)
    session.run(*PARALLEL_PYTEST, "--on=docker", *(session.posargs or RUNNER_TESTS))


@nox.session(default=False)
def oldest_pytest(session):
    """Run the runner's and the reports' tests on the oldest supported pytest."""
    install_group(session, "test", OLDEST_PYTEST)
    session.run("pytest", *(session.posargs or ["tests/runner", "tests/reporting"]))
    if sys.platform == "linux":  # there the project is a copy, at another path each time
        landlock = {"PYTEST_SANDBOX_NATIVE": "landlock"}
        session.run("pytest", "tests/runner/test_fidelity.py", env=landlock)


@nox.session(default=False)
def newest_pytest(session):
    """Run the same on pytest's newest release or pre-release."""
    install_group(session, "test")
    session.install("--pre", "--upgrade", "pytest")
    session.run("pytest", *(session.posargs or ["tests/runner", "tests/reporting"]))


@nox.session(default=False, python="3.13", venv_backend="micromamba|conda")
def conda(session):
    """Run the native provider on conda-forge's Python, which lacks some newer system calls."""
    install_group(session, "runner")
    session.run("pytest", *(session.posargs or ["tests/providers/native", "tests/runner"]))


@nox.session(default=False, tags=["standin"])
@nox.parametrize(("cloud", "sdk"), list(STANDINS.values()), ids=list(STANDINS))
def standin(session, cloud, sdk):
    """Run the runner's tests and click's on a cloud's real SDK, against a mock server."""
    # No more than they need, because each machine is sent all of it.
    session.install("-e", f".[{cloud}]", sdk, *nox.project.dependency_groups(PYPROJECT, "runner"))
    session.run(*PARALLEL_PYTEST, "tests/runner", f"--on={cloud}", *session.posargs)
    click = [f"--suite={CLICK},{sdk}", "--", f"--sandbox-provider={cloud}"]
    on_standin = ["python", "-m", "tests.standins", cloud, "--"]
    session.run(*on_standin, "python", "benchmarks/real_suites.py", *click)


@nox.session(default=False, tags=["standin"])
@nox.parametrize("line", ["2", "0"], ids=["all", "daytona-0"])
def standin_providers(session, line):
    """Run every test of the cloud providers, conformance included, on every mock server."""
    install_group(session, "runner", f"daytona=={line}.*")
    tests = ["tests/providers/cloud", *(["-k", "daytona"] if line == "0" else [])]
    env = {"ALL_STANDINS": "1", "PYTEST_SANDBOX_TEST_STRICT": "1"}
    session.run(*PARALLEL_PYTEST, *tests, *session.posargs, env=env)


@nox.session(default=False)
def kubernetes(session):
    """Start a real cluster, and run the provider's tests, the runner's and click's on it."""
    session.install("-e", ".[kubernetes]", *nox.project.dependency_groups(PYPROJECT, "runner"))
    pytest = ["pytest", "--on=kubernetes"]
    wrapper = [".ci/kubernetes.sh", "run"]
    if session.posargs:
        session.run(*wrapper, *pytest, *session.posargs, external=True)
        return
    session.run(*wrapper, *pytest, "tests/providers/kubernetes", external=True)
    session.run(*wrapper, *pytest, "-n", "auto", "tests/runner", external=True)
    env = {
        "SANDBOX_KUBERNETES_NAMESPACE": "tests",
        "SANDBOX_KUBERNETES_IMAGE": "local/debian-python:3.11",
        "PYTEST_ADDOPTS": "-k 'not less'",  # a program that the image lacks
    }
    click = ["benchmarks/real_suites.py", "--suite=click", "--", "--sandbox-provider=kubernetes"]
    session.run(*wrapper, "python", *click, env=env, external=True)


@nox.session(default=False)
@nox.parametrize("kind", PODMANS, ids=PODMANS)
def podman(session, kind):
    """Start a real Podman, and run the docker provider's tests and the runner's on it."""
    session.install("-e", ".[docker]", *nox.project.dependency_groups(PYPROJECT, "runner"))
    # A rootless engine belongs to another user than the tests, which only conformance allows for.
    tests = ["tests/providers/docker/test_conformance.py"]
    tests = tests if kind.endswith("rootless") else ["tests/providers/docker", "tests/runner"]
    pytest = ["pytest", "-n", "auto", "--on=docker", *(session.posargs or tests)]
    session.run(".ci/podman.sh", "run", kind, *pytest, external=True)


@nox.session(default=False, tags=CI_SERIAL)
def podman_conformance(session):
    """Start Debian's Podman, and run the conformance suite on it."""
    session.install("-e", ".[docker]", *nox.project.dependency_groups(PYPROJECT, "runner"))
    pytest = ["pytest", "tests/providers/docker/test_conformance.py"]
    session.run(".ci/podman.sh", "run", "4", *pytest, external=True)


# A virtual environment of its own, because each pod is sent every installed package.
@nox.session(default=False, tags=CI_SERIAL, venv_backend="venv")
def kubernetes_conformance(session):
    """Start a real cluster, and run the conformance suite and the main failure cases on it."""
    session.install("-e", ".[kubernetes]", "pytest-timeout")
    keywords = "test_conformance or install_once or lost_pod or restarted or printed_role"
    pytest = ["pytest", "--on=kubernetes", "tests/providers/kubernetes", "-k", keywords]
    session.run(".ci/kubernetes.sh", "run", *pytest, external=True)


@nox.session(default=False)
def kernels(session):
    """Test namespaces and Landlock on Debian's kernels under emulation. `-- amd64-6.1` selects."""
    session.install("uv")
    # Concurrently, because each emulator uses one core.
    script = '.ci/kernels.sh "${0%-*}" "${0#*-}" 2>&1 | sed -u "s/^/$0: /"'
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(session.run, "bash", "-o", "pipefail", "-c", script, kernel, external=True)
            for kernel in session.posargs or KERNELS
        ]
    for run in runs:
        run.result()


@nox.session(default=False)
def windows(session):
    """Test detection, simulation and the commands on Windows, or elsewhere under Wine."""
    if sys.platform == "win32":
        install_group(session, "test")
        session.run("pytest", *(session.posargs or WINDOWS_TESTS))
    else:
        session.install("pip")
        wine = ["tests/windows/wine.py", f"--directory={session.cache_dir / 'wine'}"]
        session.run("python", *wine, "-o", f"testpaths={' '.join(WINDOWS_TESTS)}", *session.posargs)


@nox.session(default=False)
def real_suites(session):
    """Compare other projects' suites with and without a sandbox."""
    session.run("python", "benchmarks/real_suites.py", *session.posargs)


@nox.session(default=False)
def plugins(session):
    """Compare other plugins with and without a sandbox. `-- --write` updates the docs' table."""
    session.install("uv")
    session.run("python", "benchmarks/plugins/compare.py", *session.posargs)


@nox.session(default=False)
def django(session):
    """Run a Django suite on a real PostgreSQL, twenty times with two workers."""
    session.install("-e", ".[docker]", "django", "psycopg[binary]", "pytest-django", "pytest-xdist")
    session.run("python", "benchmarks/plugins/django_postgres.py", *session.posargs)


# A virtual environment of its own, because the other sessions upload every installed package.
@nox.session(default=False, tags=CI_SERIAL, venv_backend="venv", python=EXAMPLE_PYTHON)
def example(session):
    """Run the README's demo, and the guide's Django service on a real PostgreSQL."""
    packages = nox.project.dependency_groups(PYPROJECT, "example")
    session.install("-e", ".", "pytest-timeout", *packages)
    session.run("pytest", "fixtures/demo", "--sandbox-provider=auto")
    session.run("pytest", "tests/examples")


@nox.session(default=False)
def benchmark(session):
    """Measure what a sandbox adds to a run, beside its peers."""
    session.run("python", "benchmarks/run.py", *session.posargs)


image = os.environ.get("PYTEST_SANDBOX_TEST_IMAGE")
add_sessions(
    install=["hypothesis", "markdown-it-py"],
    args=[*PORTABLE_TESTS, *([f"--sandbox-image=docker={image}"] if image else [])],
)


@nox.session(default=False)
def detectors(session):
    """Run other people's detectors and clients under simulation, where there is no network."""
    session.install("-e", ".[simulate]", *nox.project.dependency_groups(PYPROJECT, "detectors"))
    session.run("python", "fixtures/offline/offline.py", *session.posargs)
