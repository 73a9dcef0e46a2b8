"""Between the units of a narrow scope, files are restored in place."""

import shutil
from pathlib import Path

import pytest

from tests.guest import random_tree
from tests.prerequisites import require_condition

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.own_mechanism]


@pytest.fixture(params=["namespaces", "landlock"])
def resettable(request, whole, provider):
    """A project on each native mechanism, or once on another provider."""
    if provider == "native":
        if request.param == "namespaces":
            request.getfixturevalue("private_root")
        whole.env["PYTEST_SANDBOX_NATIVE"] = request.param
    elif request.param == "landlock" or provider == "kubernetes":
        pytest.skip("the mechanism is chosen only on native")
    return whole


def test_random_changes_are_undone_in_one_sandbox(resettable):
    resettable.write(
        {"data/a/b/a": "deep", "data/a/a": "text", "data/b": "", "node_modules/a/b": "module"},
        random_tree=Path(random_tree.__file__).read_text(),
        test_changes="""
        import os, random, subprocess, tempfile
        from multiprocessing.shared_memory import _posixshmem
        import pytest
        from random_tree import apply_random_operations, read_tree

        ROOTS = [os.path.realpath(path) for path in ("data", "node_modules", os.environ["HOME"])]
        ROOTS.append(os.path.realpath(tempfile.mkdtemp()))
        for root in ROOTS:
            apply_random_operations(root, random.Random(1), 4)
        EXPECTED = [read_tree(root) for root in ROOTS]
        LOG = open("log", "w+", buffering=1)
        LOG.write("collected\\n")

        @pytest.mark.parametrize("seed", range(1, 13))
        def test_changes(seed):
            assert [read_tree(root) for root in ROOTS] == EXPECTED
            assert open("pytest.ini").read() == "[pytest]\\n"
            LOG.write("test\\n")
            assert open("log").read() == "collected\\ntest\\n"
            _posixshmem.shm_open("/segment", os.O_CREAT | os.O_EXCL | os.O_RDWR)
            subprocess.run("echo more >> pytest.ini", shell=True, check=True)
            for root in ROOTS:
                apply_random_operations(root, random.Random(seed), seed)
        """,
    )
    result = resettable.run("--sandbox-scope=function", "--sandbox-hide=*").expect_exit(
        0, passed=12
    )
    assert "sandboxes" not in result.out
    assert (resettable.path / "data/a/a").read_text() == "text"


def test_processes_modules_and_open_files_after_a_reset(resettable):
    resettable.write(
        {"data.txt": "original"},
        settings="VALUE = 0",
        test_changes="""
        import os, pytest, socket, subprocess
        from pathlib import Path

        DATA = open("data.txt", "r+")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            ADDRESS = probe.getsockname()

        @pytest.mark.parametrize("value", [1, 2])
        def test_edits_a_module_and_leaks_a_server(value):
            Path("settings.py").write_text(f"VALUE = {value}")
            import settings
            assert settings.VALUE == value
            server = socket.create_server(ADDRESS)
            subprocess.run("setsid sleep 60 &", shell=True, pass_fds=[server.fileno()])

        def test_deletes_an_open_file():
            import settings
            assert settings.VALUE == 0
            os.unlink("data.txt")

        def test_descriptor_refers_to_the_file():
            print("replaced", file=DATA, flush=True)
            assert Path("data.txt").read_text() == "replaced\\n"

        @pytest.mark.parametrize("attempt", [1, 2])
        def test_directory_in_shared_memory(attempt):
            os.mkdir(f"/dev/shm/reset-{ADDRESS[1]}")
        """,
    )
    resettable.run("--sandbox-scope=function").expect_exit(0, "a test removed or renamed", passed=6)


@pytest.mark.parametrize("mechanism", ["namespaces", "bubblewrap"])
@pytest.mark.usefixtures("only_native", "private_root")
def test_original_view_is_read_only_and_hides_secrets(whole, mechanism):
    whole.env["PYTEST_SANDBOX_NATIVE"] = mechanism
    whole.write(
        {".env": "TOKEN=secret"},
        test_original="""
        import os, pytest
        def test_original():
            os.unlink("pytest.ini")
            names = os.listdir("/run/sandbox-original")
            assert ".env" not in names
            assert "pytest.ini" in names or not os.listdir("/run/sandbox-changes")  # no overlay
            with pytest.raises(OSError):
                open("/run/sandbox-original/pytest.ini", "w")
        """,
    )
    require_condition(mechanism != "bubblewrap" or shutil.which("bwrap"), "bubblewrap")
    whole.run("--sandbox-hide=*").expect_exit(0, passed=1)
