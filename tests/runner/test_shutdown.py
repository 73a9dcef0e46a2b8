"""A worker, and each fork of it, exits as plain pytest does."""

import gzip
import zipfile

import pytest

pytestmark = pytest.mark.sandbox(provider="host")

UNCLOSED_FILES = """
    import csv, ctypes, gzip, logging.handlers, os, threading, time, weakref, zipfile
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    ROWS = open("out/rows.csv", "w")
    ROWS.write("header\\n")
    resources = []
    weakref.finalize(ROWS, Path("out/import-finalizer").write_text, "data")

    class Resource:
        def __init__(self): self.file = open("out/destructor", "w")
        def __del__(self): self.file.write("data"), self.file.close()

    def write_after_main_thread():
        threading.main_thread().join()
        Path("out/thread").write_text("data")

    def test_leaves_files_open(pytestconfig):
        csv.writer(ROWS, lineterminator="\\n").writerow(["a", 1])
        resources.extend([gzip.open("out/data.gz", "wt"), zipfile.ZipFile("out/data.zip", "w")])
        resources[0].write("data")
        resources[1].writestr("name", "data")
        resources.extend([Resource(), ThreadPoolExecutor()])
        resources[-1].submit(Path("out/pool").write_text, "data")
        weakref.finalize(resources[2], Path("out/finalizer").write_text, "data")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"data", ctypes.c_void_p(libc.fopen(b"out/stdio", b"w")))
        handler = logging.handlers.MemoryHandler(9, 99, logging.FileHandler("out/log"))
        logging.getLogger("buffered").addHandler(handler)
        logging.getLogger("buffered").error("data")
        threading.Thread(target=write_after_main_thread).start()
"""


def assert_files_are_complete(directory):
    assert (directory / "rows.csv").read_text() == "header\na,1\n"
    assert gzip.decompress((directory / "data.gz").read_bytes()) == b"data"
    with zipfile.ZipFile(directory / "data.zip") as archive:
        assert archive.read("name") == b"data"
    names = ["destructor", "thread", "pool", "finalizer", "import-finalizer", "stdio", "log"]
    contents = {name: (directory / name).read_text().strip() for name in names}
    assert contents == dict.fromkeys(names, "data")


@pytest.mark.parametrize("scope", ["session", "function"])
def test_unclosed_files_are_complete(whole, scope):
    """An output option keeps a narrow scope in forks, which `write` does not."""
    whole.write(
        conftest="""
        import os
        def pytest_addoption(parser): parser.addoption("--report-dir", help="output directory")
        def pytest_configure(config): os.makedirs(config.option.report_dir, exist_ok=True)
        """,
        test_files=UNCLOSED_FILES,
    )
    flags = ["--report-dir=out", f"--sandbox-scope={scope}"]
    result = whole.run(*flags, *["--sandbox-write=out"] * (scope == "session")).expect_exit(
        0, passed=1
    )
    assert "stopped at exit" not in result.out
    assert_files_are_complete(whole.path / "out")


def test_blocked_thread_is_named_and_files_are_flushed(whole):
    blocked_thread = """
    def test_blocked_thread():
        def block(file): threading.Event().wait()
        file = open("out/thread-local", "w")
        file.write("data")
        threading.Thread(target=block, args=[file], name="poller").start()
    """
    whole.write({"out/rows.csv": "previous"}, test_files=UNCLOSED_FILES + blocked_thread)
    whole.run("--sandbox-write=out").expect_exit(0, "5 s timeout: thread 'poller'", passed=2)
    assert_files_are_complete(whole.path / "out")
    assert (whole.path / "out/thread-local").read_text() == "data"


@pytest.mark.parametrize("scope", ["session", "function"])
def test_crash_in_a_destructor_fails_the_run(project, scope):
    project.write(
        test_crash="""
        import os
        class Resource:
            def __del__(self, abort=os.abort): abort()
        def test_crash(pytestconfig): pytestconfig.resource = Resource()
        """
    )
    result = project.run(f"--sandbox-scope={scope}")
    result.expect_exit(1, "SIGABRT during interpreter shutdown", "in __del__", passed=1, error=1)


@pytest.mark.parametrize("owner", ["request.session", "PLUGIN"])
def test_destructor_runs_when_only_a_frozen_object_holds_it(whole, owner):
    """The objects that exist before the first conftest are exempt from garbage collection."""
    whole.write(
        early_plugin=f"""
        import os
        class Resource:
            def __del__(self, abort=os.abort): abort()
        class Unhashable(type): __hash__ = None
        INSTANCE = Unhashable("Instance", (), {{}})()
        class PLUGIN: resource = {"Resource()" if owner == "PLUGIN" else None}
        """,
        test_holder=f"""
        from early_plugin import Resource
        def test_holder(request): {"pass" if owner == "PLUGIN" else f"{owner}.held = Resource()"}
        """,
    )
    result = whole.run("-o", "pythonpath=.", "-p", "early_plugin")
    result.expect_exit(1, "SIGABRT during interpreter shutdown", passed=1, error=1)


@pytest.mark.parametrize("hook", ["pytest_sessionfinish", "pytest_unconfigure"])
def test_os_exit_in_a_final_hook_is_no_crash(whole, hook):
    """Projects use it to skip threads that would block the exit."""
    whole.write(
        conftest=f"import os\ndef {hook}(): os._exit(0)",
        test_passes="def test_passes(): pass",
        test_fails="def test_fails(): assert False",
        test_teardown="""
        import os, pytest
        @pytest.fixture(scope="session")
        def resource(): yield; os._exit(0)
        def test_teardown(resource): pass
        """,
    )
    whole.run("test_passes.py").expect_exit(0, passed=1)
    whole.run("test_fails.py").expect_exit(1, failed=1)
    whole.run("test_teardown.py").expect_exit(1, "exit status 0")


@pytest.mark.parametrize("hook", ["sessionfinish", "terminal_summary", "unconfigure"])
def test_sys_exit_in_a_final_hook_sets_the_exit_status(whole, hook):
    whole.write(
        conftest=f"import sys\ndef pytest_{hook}(): print('message of the hook'), sys.exit(7)",
        test_passes="def test_passes(): pass",
        test_fails="def test_fails(): assert False",
    )
    whole.run().expect_exit(7, "message of the hook", passed=1, failed=1)
    whole.run("--sandbox-workers=2", "test_passes.py").expect_exit(7, passed=1)


def test_background_process_finishes_its_file(whole):
    whole.write(
        {"out/rows": "previous"},
        test_background="""
        import os, subprocess
        def test_background():
            wait_for_pytest = f"while kill -0 {os.getpid()}; do sleep 0.02; done"
            subprocess.Popen(f"(printf a; {wait_for_pytest}; printf b) > out/rows", shell=True)
        """,
    )
    whole.run("--sandbox-write=out").expect_exit(0, passed=1)
    assert (whole.path / "out/rows").read_text() == "ab"


def test_file_of_a_stopped_process_is_kept_aside(whole, only_native):
    whole.write(
        dict.fromkeys(["out/open", "out/reopened", "out/child", "../outside/open"], "previous"),
        test_background="""
        import multiprocessing, os, signal, subprocess
        def write_forever(has_started):
            with open("out/child", "w"): has_started.set(), signal.pause()
        def test_background():
            for script in (
                "exec 3>out/open 4>$OUTSIDE/open; echo; exec sleep 600",
                ": >out/reopened; echo; while sleep 0.2; do echo >>out/reopened; done",
            ):
                subprocess.Popen(script, shell=True, stdout=subprocess.PIPE).stdout.readline()
            context = multiprocessing.get_context("fork")
            context.Process(target=write_forever, args=[has_started := context.Event()]).start()
            assert has_started.wait(60)
            with open("out/complete", "w") as file: file.write("data")
        """,
    )
    outside, names = whole.path.parent / "outside", ["child", "open", "reopened"]
    result = whole.run(
        "--sandbox-write=out", f"--sandbox-write={outside}", f"--sandbox-env=OUTSIDE={outside}"
    )
    result.expect_exit(1, f"{outside}/open (a background process was still writing", passed=1)
    assert [(whole.path / "out" / name).read_text() for name in names] == ["previous"] * 3
    assert sorted(path.name for path in whole.path.glob("out/.sandbox-kept-*/new/out/*")) == names
    assert (whole.path / "out/complete").read_text() == "data"
