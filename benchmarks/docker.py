"""What the docker provider adds to `docker run`, and how much of a large project it sends again.

    python benchmarks/docker.py [--image NAME] [--rounds N]

It measures the pytest and plugins of the environment that runs it, so use a fresh venv with
`pip install '.[docker]'`. The engine must be on this machine, for the run by hand to mount files.
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from pytest_sandbox.providers.docker import PROVIDER, confinement, images
from pytest_sandbox.providers.docker.engine import connect_engine
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.project import find_project
from pytest_sandbox.workspace.upload.layout import Layout

ENVIRON = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}


def time_command(command, directory, expected, env=ENVIRON):
    started = time.perf_counter()
    result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    elapsed = time.perf_counter() - started
    if f"{expected} passed" not in result.stdout:
        sys.exit(f"{command} went wrong:\n{result.stdout}{result.stderr}")
    return elapsed


def build_sandboxed_command(image):
    pytest = Path(sys.executable).with_name("pytest")
    return [pytest, "-q", "--sandbox-provider=docker", f"--sandbox-image={image}"]


def build_manual_command(image, directory):
    """Return a `docker run` command for the pytest in the provider's prepared image."""
    request = Request(find_project(str(directory)), Policy(image=(("docker", image),)), {})
    engine, user = (
        connect_engine(),
        confinement.get_container_user(connect_engine(), owns_binds=False),
    )
    base = images.get_base_image(engine, request)
    prepared = images.prepare_image(engine, base, Layout(request, str(directory)), user)
    options = [
        "--rm",
        "--network=none",
        f"--volume={directory}:{directory}",
        f"--workdir={directory}",
    ]
    options += [f"--user={user.uid}", f"--entrypoint={confinement.VENV}/bin/pytest"]
    return ["docker", "run", *options, prepared.id, "-q"]


def measure_warm_runs(image, root, rounds):
    # Two copies, so that neither side gains from the other's bytecode.
    sandboxed, manual = root / "ours", root / "theirs"
    body = "".join(f"def test_{n}():\n    assert {n} + 1 > {n}\n\n" for n in range(50))
    for directory in (sandboxed, manual):
        directory.mkdir()
        for number in range(10):
            (directory / f"test_{number}.py").write_text(body)
    print(f"first run: {time_command(build_sandboxed_command(image), sandboxed, 500):.2f} s")
    sides = {
        "pytest-sandbox": (build_sandboxed_command(image), sandboxed),
        "by hand": (build_manual_command(image, manual), manual),
    }
    times = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, (command, directory) in sides.items():
            times[name].append(time_command(command, directory, 500))
            time.sleep(0.5)  # let the engine clean up
    medians = {name: statistics.median(samples[1:]) for name, samples in times.items()}
    for name, median in medians.items():
        print(f"500 tests, {name}: median {median:.3f} s, best {min(times[name]):.3f} s")
    print(f"added: {medians['pytest-sandbox'] - medians['by hand']:+.3f} s")


@contextlib.contextmanager
def run_counting_proxy(path):
    """Proxy the engine's socket at `path`. Yield a list of the chunks sent to the engine."""
    engine = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")
    sent = []

    def forward_data(source, sink, record):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept_clients():
        while True:
            client, server = listener.accept()[0], socket.socket(socket.AF_UNIX)
            server.connect(engine)
            for arguments in ((client, server, sent.append), (server, client, len)):
                threading.Thread(target=forward_data, args=arguments, daemon=True).start()

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept_clients, daemon=True).start()
        yield sent


def measure_large_project(image, root):
    directory = root / "large"
    for number in range(20_000):
        path = directory / f"data/{number % 200}/{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"<file {number}>{os.urandom(1000).hex()}")
    (directory / "test_one.py").write_text("def test_one(): pass\n")
    with run_counting_proxy(root / "proxy") as sent:
        env = ENVIRON | {"DOCKER_HOST": f"unix://{root}/proxy"}
        for step in ("first run", "unchanged", "one file changed"):
            if step == "one file changed":
                (directory / "data/7/7.txt").write_text("<file 7> has changed")
            sent.clear()
            elapsed = time_command(
                [*build_sandboxed_command(image), "test_one.py"], directory, 1, env
            )
            traffic = b"".join(sent)
            counts = f"{traffic.count(b'<file ')} of them sent, {len(traffic) / 1e3:.0f} kB in all"
            print(f"20,000 files, {step}: {counts}, {elapsed:.2f} s")
    for leftover in PROVIDER.leftovers():
        if leftover.project == str(directory) and leftover.state == "cached files":
            PROVIDER.remove(leftover)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "python:{}.{}-slim".format(*sys.version_info)
    parser.add_argument("--image", default=os.environ.get("PYTEST_SANDBOX_TEST_IMAGE", default))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        measure_warm_runs(options.image, Path(root).resolve(), options.rounds)
        measure_large_project(options.image, Path(root).resolve())


if __name__ == "__main__":
    sys.path.pop(0)  # this file would otherwise hide the docker SDK
    main()
