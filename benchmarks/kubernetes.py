"""What pods cost, from a venv with the plugin and its `kubernetes` extra.

nox -s benchmark -- kubernetes pods

Each scenario starts a one-node cluster, as root on Debian, unless `.ci/kubernetes.sh` provides one.
"""

import contextlib
import os
import shlex
import subprocess
import tempfile
import time

from environments import REPOSITORY

CLUSTER_SCRIPT = REPOSITORY / ".ci/kubernetes.sh"
IMPORTING = "def test_{{n}}():\n    import {module}\n"
POD_COUNT, TESTS_PER_POD, SLEEP_SECONDS = 20, 40, 3
SLEEPING = f"def test_{{n}}():\n    import time\n    time.sleep({SLEEP_SECONDS})\n"


@contextlib.contextmanager
def use_cluster(bench):
    """Yield the pytest command that runs tests in pods, or None if no cluster can be started."""
    with contextlib.ExitStack() as stack:
        variables = dict(os.environ)
        if "PYTEST_SANDBOX_TEST_NAMESPACE" not in variables:
            if os.geteuid():
                print("\nKubernetes is left out: starting a cluster needs root")
                yield None
                return
            stack.callback(subprocess.run, [CLUSTER_SCRIPT, "stop"], check=True)
            exports = subprocess.check_output([CLUSTER_SCRIPT, "start"], text=True)
            variables |= (word.split("=", 1) for word in shlex.split(exports) if "=" in word)
        yield [
            "env",
            f"KUBECONFIG={variables['KUBECONFIG']}",
            f"SANDBOX_KUBERNETES_NAMESPACE={variables['PYTEST_SANDBOX_TEST_NAMESPACE']}",
            f"SANDBOX_KUBERNETES_IMAGE={variables['PYTEST_SANDBOX_TEST_IMAGE']}",
            *bench.get_pytest_command("kubernetes", f"{REPOSITORY}[kubernetes]"),
            "--sandbox-provider=kubernetes",
        ]


def time_cold_run(bench, command, project):
    env = bench.env | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=bench.directory)}
    started = time.perf_counter()
    subprocess.run(command, cwd=project, env=env, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def measure_kubernetes(bench):
    """Warm runs of one test. The SDK and `requests` are uploaded only if the test imports them."""
    with use_cluster(bench) as on_pods:
        if not on_pods:
            return
        commands = {"plain": on_pods[:-1], "kubernetes": on_pods}
        for module, rounds in (("os", 5), ("requests", 1), ("kubernetes", 1)):
            project = bench.create_project(1, IMPORTING.format(module=module))
            title = f"1 test that imports {module}"
            bench.compare_commands(title, project, commands, min(rounds, bench.rounds))


def measure_pods(bench):
    """Cold runs: one test, and sleeping tests on many pods."""
    with use_cluster(bench) as on_pods:
        if not on_pods:
            return
        one_test = time_cold_run(bench, on_pods, bench.create_project(1))
        print(f"\n1 test on a cold pod: {one_test:.1f} s", flush=True)
        project = bench.create_project(count := POD_COUNT * TESTS_PER_POD, SLEEPING)
        seconds = time_cold_run(bench, [*on_pods, f"--sandbox-workers={POD_COUNT}"], project)
        ideal = TESTS_PER_POD * SLEEP_SECONDS
        print(
            f"{count} tests of {SLEEP_SECONDS} s on {POD_COUNT} cold pods: {seconds:.1f} s, "
            f"which is {(seconds - one_test) / ideal:.2f}x the ideal {ideal} s, plus one start-up"
        )
