"""Engine discovery and engine differences. Snap's and rootless engines are simulated."""

import json
import os
import socket
import sys

import pytest

from pytest_sandbox.conformance import Guest
from pytest_sandbox.errors import Unavailable
from pytest_sandbox.providers.docker import PROVIDER, confinement, local_client
from pytest_sandbox.providers.docker.engine import connect_engine
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.workspace.project import find_project
from tests.providers.docker.engine import get_test_image, make_image_policy
from tests.runner.project import Project

pytestmark = pytest.mark.sandbox(provider="host")


def start(directory, **policy):
    return PROVIDER.start(Request(find_project(str(directory)), make_image_policy(**policy), {}))


def patch_host_config(monkeypatch, edit):
    get_test_image()
    create = connect_engine().create_container_from_config

    def create_edited(config, name):
        edit(config["HostConfig"])
        return create(config, name)

    monkeypatch.setattr(connect_engine(), "create_container_from_config", create_edited)


def test_podmans_socket_is_found_where_dockers_is_dead(tmp_path_factory, monkeypatch):
    runtime = tmp_path_factory.mktemp("run")
    (runtime / "podman").mkdir()
    monkeypatch.setattr(local_client, "_DEFAULT", str(runtime / "default.sock"))
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST"):
        monkeypatch.delenv(name, raising=False)
    for name in ("XDG_RUNTIME_DIR", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(runtime))
    socket.create_server(local_client._DEFAULT, family=socket.AF_UNIX).close()
    with socket.create_server(podman := f"{runtime}/podman/podman.sock", family=socket.AF_UNIX):
        assert local_client.find_local_socket() == podman
        with socket.create_server(docker := f"{runtime}/docker.sock", family=socket.AF_UNIX):
            assert local_client.find_local_socket() == docker
        (runtime / "config.json").write_text(json.dumps({"currentContext": "colima"}))
        assert local_client.find_local_socket() is None


def test_a_run_uses_the_socket_that_it_found(tmp_path, tmp_path_factory):
    get_test_image()
    if os.path.exists(local_client._DEFAULT):
        pytest.skip("this machine's own engine would come first")
    user = Project(tmp_path, "docker", "whole")
    (link := tmp_path_factory.mktemp("run") / "podman/podman.sock").parent.mkdir()
    link.symlink_to(user.env.pop("DOCKER_HOST").removeprefix("unix://"))
    user.env |= dict.fromkeys(("XDG_RUNTIME_DIR", "DOCKER_CONFIG"), str(link.parents[1]))
    user.write(test_it="def test_it(): pass")
    user.run("--sandbox-install=none").expect_exit(0, passed=1)
    user.run_command(
        [sys.executable, "-m", "pytest_sandbox", "ls", "--provider=docker"]
    ).expect_exit(0)


@pytest.mark.parametrize("command", ["select", "doctor"])
def test_only_start_pulls_an_image(tmp_path, command):
    get_test_image()
    argv = [sys.executable, "-m", "pytest_sandbox", command, "--provider=docker"]
    argv.append("--image=127.0.0.1:9/absent:1")
    user = Project(tmp_path, "docker", "whole")
    assert "pulling" not in user.run_command(argv).expect_exit(0, "has yet to be pulled").text
    user.run_command([*argv, "--start"]).expect_exit(1, "pulling", "could not get the image")


def test_a_memory_limit_that_is_dropped_in_silence_is_declined(tmp_path, monkeypatch):
    patch_host_config(monkeypatch, lambda config: config.update(Memory=0, MemorySwap=0))
    with pytest.raises(Unavailable, match="cannot limit memory"):
        start(tmp_path, memory=256 << 20)


def test_an_engine_that_refuses_no_new_privileges(tmp_path, monkeypatch):
    def as_snap(config):
        if config["SecurityOpt"]:
            raise local_client.EngineError(500, "exec /usr/bin/python3: operation not permitted")

    patch_host_config(monkeypatch, as_snap)
    sandbox = start(tmp_path)
    try:
        assert "NoNewPrivs:\t1" in Guest(sandbox).get_value("read('/proc/self/status')")
    finally:
        sandbox.stop()


@pytest.mark.parametrize(
    ("options", "owns_binds", "uid"),
    [([], False, 1234567), (["name=rootless"], False, 1000), (["name=rootless"], True, 0)],
)
def test_a_large_uid_is_replaced_only_where_it_is_not_mapped(monkeypatch, options, owns_binds, uid):
    class Engine:
        def info(self):
            return {"SecurityOptions": options}

    monkeypatch.setattr(os, "getuid", lambda: 1234567)
    assert confinement.get_container_user(Engine(), owns_binds=owns_binds).uid == uid
