"""Scenarios for run.py: what a sandbox adds to plain pytest, beside what its peers add.

Each tool has its own venv. The tools take turns, and the medians are reported. `docker run` joins
in when PYTEST_SANDBOX_TEST_IMAGE names an image, and `srt` when it is on PATH.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from bench import DOCKER, NATIVE, TRIVIAL
from environments import REPOSITORY, unpack_sdist

LANDLOCK = ["env", "PYTEST_SANDBOX_NATIVE=landlock"]
REAL_SUITES = ("click==8.5.1", "more-itertools==11.2.1")
#: The fork plugins do not work on later versions.
OLDER_PYTEST = "pytest<9.2"
MODIFYING = """
def test_{n}():
    with open("data.txt", "w") as file:
        file.write("{n}")
"""
#: Blocks the worker's plugin that attributes side effects to tests.
NO_RECORDING = ["-p", "no:sandbox-side-effects"]
LARGE_PROJECT_TITLE = "50 tests, 20,000 ignored files, 400 MB of data"


def measure_whole(bench):
    for count in (1, 500, 5000):
        project = bench.create_project(count)
        commands = {"plain": bench.plain, "native": [*bench.with_plugin, NATIVE]}
        commands["native, env"] = [*bench.with_plugin, NATIVE, "--sandbox-env=DATABASE_URL"]
        commands["landlock"] = [*LANDLOCK, *bench.with_plugin, NATIVE]
        commands["xdist -n1"] = [*bench.xdist, "-n1"]
        if image := os.environ.get("PYTEST_SANDBOX_TEST_IMAGE"):
            commands["docker run"] = _build_docker_run_command(bench, project, image)
        if shutil.which("srt"):
            commands["srt"] = [
                "srt",
                "--settings",
                _write_srt_settings(bench, project),
                *bench.plain,
            ]
        bench.compare_commands(f"Whole run, {count} trivial tests", project, commands)


def measure_startup(bench):
    """The time that `native` adds to 500 tests, as a share of what `docker run` adds."""
    project, native = bench.create_project(500), [*bench.with_plugin, NATIVE]
    commands = {"plain": bench.plain, "namespaces": native, "landlock": [*LANDLOCK, *native]}
    if image := os.environ.get("PYTEST_SANDBOX_TEST_IMAGE"):
        commands["docker run"] = _build_docker_run_command(bench, project, image)
    medians = bench.compare_commands("Time added to 500 trivial tests", project, commands)
    added = {name: seconds - medians["plain"] for name, seconds in medians.items()}
    for name in ("namespaces", "landlock") if image else ():
        print(f"  {name} adds {added[name] / added['docker run']:.2f}x what docker run adds")


def _build_docker_run_command(bench, project, image):
    """Use the host's own interpreter, so that only the container makes the difference."""
    shared = {project, bench.plain[0].parent.parent, Path(sys.base_prefix)} - {Path("/usr")}
    mounts = [f"--volume={path}:{path}" for path in shared]
    run = ["docker", "run", "--rm", "--network=none", f"--workdir={project}", *mounts]
    return [*run, image, *bench.plain]


def _write_srt_settings(bench, project):
    path = bench.directory / "srt.json"
    path.write_text(
        '{"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": '
        f'{{"denyRead": [], "denyWrite": [], "allowWrite": ["{project}", "/tmp"]}}}}'
    )
    return path


def measure_idle(bench):
    commands = {"plain": bench.plain, "plugin installed": bench.with_plugin}
    bench.compare_commands(
        "Nothing marked, 1 test", bench.create_project(1), commands, 4 * bench.rounds
    )
    bench.compare_commands(
        "Nothing marked, 500 tests", bench.create_project(500), commands, 4 * bench.rounds
    )


def measure_marked(bench):
    five = "import pytest\npytestmark = pytest.mark.sandbox\n"
    five += "".join(TRIVIAL.format(n=n) for n in range(5))
    for position, name in (("first", "test_.py"), ("last", "test_z.py")):
        commands = {
            "--no-sandbox": [*bench.with_plugin, "--no-sandbox"],
            "native": bench.with_plugin,
        }
        project = bench.create_project(4995, files={name: five})
        bench.compare_commands(f"5 marked tests among 5000, {position}", project, commands)


def measure_conftest(bench):
    project = bench.create_project(500, files={"conftest.py": "import time\ntime.sleep(1)"})
    commands = {"plain": bench.plain, "native": [*bench.with_plugin, NATIVE]}
    commands["xdist -n1"] = [*bench.xdist, "-n1"]
    bench.compare_commands(
        "A conftest.py that takes 1 s to import", project, commands, min(3, bench.rounds)
    )


def measure_function(bench):
    commands = {
        "plain": bench.plain,
        "native, scope=function": [*bench.with_plugin, NATIVE, "--sandbox-scope=function"],
        "pytest-forked": [
            *bench.get_pytest_command("forked", OLDER_PYTEST, "pytest-forked"),
            "--forked",
        ],
        "pytest-isolate": [
            *bench.get_pytest_command("isolate", OLDER_PYTEST, "pytest-isolate"),
            "--isolate",
        ],
    }
    bench.compare_commands(
        "A process for each of 500 tests", bench.create_project(500), commands, min(5, bench.rounds)
    )


def measure_reset(bench):
    """Each test changes an existing project file. pytest-forked does not restore it."""
    narrow = [*bench.with_plugin, NATIVE, "--sandbox-scope=function"]
    commands = {
        "pytest-forked": [
            *bench.get_pytest_command("forked", OLDER_PYTEST, "pytest-forked"),
            "--forked",
        ],
        "namespaces": narrow,
        "landlock": [*LANDLOCK, *narrow],
    }
    project = bench.create_project(100, MODIFYING, files={"data.txt": "original"})
    bench.compare_commands(
        "100 tests that modify a project file", project, commands, min(5, bench.rounds)
    )


def measure_output(bench):
    project = bench.create_project(200, "def test_{n}():\n    print('x' * 1_000_000)\n")
    commands = {"plain": bench.plain, "native": [*bench.with_plugin, NATIVE]}
    # JUnit may include the output, so it must be sent to the host.
    commands["native, read on the host"] = [*bench.with_plugin, NATIVE, "--junitxml=junit.xml"]
    bench.compare_commands(
        "200 tests that print 1 MB each", project, commands, min(5, bench.rounds)
    )


def measure_scale(bench):
    commands = {"plain": bench.plain, "native": [*bench.with_plugin, NATIVE]}
    for count in (5000, 50_000):
        bench.compare_commands(
            f"{count} tests", bench.create_project(count), commands, min(3, bench.rounds)
        )
    for count in (2000, 20_000):
        files = {f"data{n // 100}/file{n}.txt": "x" for n in range(count)}
        bench.compare_commands(
            f"1 test and {count} files", bench.create_project(1, files=files), commands
        )


def measure_landlock(bench):
    """Where namespaces are refused, tests run in a copy of the project."""
    sandboxed = [*LANDLOCK, *bench.with_plugin, NATIVE]
    commands, rounds = {"plain": bench.plain, "landlock": sandboxed}, min(5, bench.rounds)
    bench.compare_commands(LARGE_PROJECT_TITLE, _create_large_project(bench), commands, rounds)
    project = _create_ignored_tree(bench, "node_modules", 100_000, 1)
    bench.compare_commands("1 test, 100,000 files in node_modules", project, commands, rounds)


def measure_docker(bench):
    """Warm runs. By hand, the image's Python runs the same pytest on a mounted project."""
    if not (image := os.environ.get("PYTEST_SANDBOX_TEST_IMAGE")):
        print("\nDocker is left out: PYTEST_SANDBOX_TEST_IMAGE names no image")
        return
    sandboxed = [
        *bench.get_pytest_command("docker", f"{REPOSITORY}[docker]"),
        DOCKER,
        f"--sandbox-image={image}",
    ]
    [site] = bench.plain[0].parent.parent.glob("lib/*/site-packages")

    def build_manual_command(project):
        options = ["--rm", "--network=none", f"--user={os.getuid()}", f"--workdir={project}"]
        options += [
            f"--env=PYTHONPATH={site}",
            *(f"--volume={path}:{path}" for path in (project, site)),
        ]
        return ["docker", "run", *options, image, "python3", "-m", "pytest", "-q"]

    small, large = bench.create_project(500), _create_large_project(bench)
    try:
        bench.compare_commands(
            "500 tests on Docker",
            small,
            {"docker run": build_manual_command(small), "docker": sandboxed},
        )
        commands = {
            "plain": bench.plain,
            "docker run": build_manual_command(large),
            "docker": sandboxed,
        }
        bench.compare_commands(
            f"{LARGE_PROJECT_TITLE}, on Docker", large, commands, min(5, bench.rounds)
        )
    finally:
        listing = ["docker", "volume", "ls", "-qf", f"label=pytest-sandbox.project={large}-copy"]
        for volume in subprocess.check_output(listing, text=True).split():
            subprocess.run(["docker", "volume", "rm", volume], stdout=subprocess.DEVNULL)


def _create_large_project(bench):
    (data := _create_ignored_tree(bench, "build", 20_000, 50) / "data").mkdir()
    for n in range(4):
        (data / f"{n}.bin").write_bytes(os.urandom(100 << 20))
    return data.parent


def _create_ignored_tree(bench, directory, count, tests):
    files = {f"{directory}/part{n // 20}/file{n}.js": "x" for n in range(count)}
    project = bench.create_project(tests, files={".gitignore": f"{directory}\ndata\n", **files})
    for command in ("init", "-q"), ("add", "-A"):
        subprocess.run(["git", *command], cwd=project, check=True)
    return project


def measure_real(bench):
    for requirement in REAL_SUITES:
        tree = unpack_sdist(bench.directory, requirement)
        pytest = bench.get_pytest_command(tree.name, REPOSITORY, "-e", tree)
        commands = {"plain": [*pytest, "-p", "no:sandbox"], "native": [*pytest, NATIVE]}
        bench.compare_commands(f"The suite of {tree.name}", tree, commands, min(3, bench.rounds))


def measure_recording(bench):
    """The cost of attributing side effects, in real suites and beside many files."""
    for requirement in REAL_SUITES:
        tree = unpack_sdist(bench.directory, requirement)
        native = [*bench.get_pytest_command(tree.name, REPOSITORY, "-e", tree), NATIVE]
        commands = {"not recorded": [*native, *NO_RECORDING], "recorded": native}
        bench.compare_commands(f"Side effects in {tree.name}", tree, commands, min(5, bench.rounds))
    project = _create_ignored_tree(bench, "build", 20_000, 5000)
    for name, prefix in (("namespaces", []), ("Landlock", LANDLOCK)):
        native = [*prefix, *bench.with_plugin, NATIVE]
        commands = {"not recorded": [*native, *NO_RECORDING], "recorded": native}
        title = f"Side effects in 5000 trivial tests beside 20,000 files, on {name}"
        bench.compare_commands(title, project, commands, min(5, bench.rounds))
