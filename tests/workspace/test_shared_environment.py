"""One sandbox installs and the others unpack. The sandboxes are directories and processes here."""

import contextlib
import logging
import shutil
import subprocess
from pathlib import Path

import pytest

from pytest_sandbox.paths import ensure_cache_directory
from pytest_sandbox.routing.policy import Policy
from pytest_sandbox.workspace.dependencies import shared
from pytest_sandbox.workspace.project import find_project
from pytest_sandbox.workspace.provision import provision
from pytest_sandbox.workspace.request import Request
from tests.workspace.machine import Machine, write_files

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    machine = Machine(tmp_path, monkeypatch)
    machine.install_package("tool", {"tool.py": "print('first')"})
    return machine


@pytest.fixture
def new_sandbox(machine, caplog):
    """A function that provisions an empty sandbox, and returns where its venv came from."""

    def provision_sandbox(workers=2, **options):
        def spawn(argv, *, env, cwd):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            return stack.enter_context(subprocess.Popen(argv, cwd=cwd, bufsize=0, **pipes))

        shutil.rmtree(machine.store.parent, ignore_errors=True)
        caplog.clear()
        request = Request(find_project(str(machine.project)), Policy(), {}, workers=workers)
        paths = {"store": str(machine.store), "root": str(machine.root)}
        python = str(machine.directory / "image/bin/python")
        machine.result = provision(spawn, request, **paths, cloud=True, python=python, **options)
        unpacked = [message for message in caplog.messages if message.startswith("unpacked")]
        return unpacked[0].rpartition(" from ")[2] if unpacked else "an install"

    with contextlib.ExitStack() as stack, caplog.at_level(logging.INFO, "pytest_sandbox"):
        yield provision_sandbox


def list_archives():
    return list(Path(ensure_cache_directory("environments")).iterdir())


def test_a_changed_package_replaces_the_archive(machine, new_sandbox):
    assert [new_sandbox(), new_sandbox()] == ["an install", "the host"]
    assert machine.run_python("import tool") == "first"
    machine.run_provision()
    assert not machine.installed_anything
    write_files(machine.site, {"tool.py": "print('second')"})
    assert [new_sandbox(), new_sandbox()] == ["an install", "the host"]
    assert (machine.run_python("import tool"), len(list_archives())) == ("second", 1)


def test_another_image_gets_an_install_of_its_own(machine, new_sandbox):
    new_sandbox()
    image = next(machine.directory.glob("image/lib/*/site-packages"))
    write_files(image, {"b-1.dist-info/METADATA": "Name: b\nVersion: 1\n"})
    assert new_sandbox() == "an install"


def test_nothing_is_kept_for_one_machine_that_keeps_it_itself(new_sandbox):
    assert (new_sandbox(workers=1), list_archives()) == ("an install", [])
    new_sandbox(workers=1, is_single_run=True)
    assert new_sandbox(workers=1) == "the host"


def test_a_damaged_archive_is_dropped(machine, new_sandbox):
    new_sandbox()
    (archive,) = list_archives()
    archive.write_bytes(archive.read_bytes()[:-1] + b"?")
    assert (new_sandbox(), list_archives()) == ("an install", [])
    assert machine.run_python("import tool") == "first"


@pytest.mark.parametrize("fault", ["closed port", "wrong token"])
def test_the_host_steps_in_for_a_peer_that_fails(machine, new_sandbox, fault):
    new_sandbox()
    assert new_sandbox(address="127.0.0.1") == "the host"
    address, port, token = shared._peers[archive := list_archives()[0]]
    shared._peers[archive] = (
        (address, 9, token) if fault == "closed port" else (address, port, "0" * 32)
    )
    assert new_sandbox(address="127.0.0.1") == "the host"
    assert machine.run_python("import tool") == "first"
