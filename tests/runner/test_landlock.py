"""Under Landlock, which denies what the other mechanisms hide, results are still plain pytest's."""

import pytest

from tests.providers.native.machines import use_mechanism

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.own_mechanism]


@pytest.fixture
def whole(whole, only_native, monkeypatch):
    use_mechanism("landlock", monkeypatch, whole.path)
    whole.env["PYTEST_SANDBOX_NATIVE"] = "landlock"
    return whole


def test_a_skip_after_any_refused_write_is_an_error(whole, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "old").touch()
    operations = {
        "open": "open(new, 'w')",
        "fifo": "os.mkfifo(new)",
        "symlink": "os.symlink('x', new)",
        "rename": "os.rename(__file__, new)",
        "socket": "socket.socket(socket.AF_UNIX).bind(os.path.relpath(new))",
        "sqlite": "sqlite3.connect(new)",
        "uri": "sqlite3.connect(f'file:{new}?mode=rwc', uri=True)",
        "remove": "os.remove(old)",
        "chmod": "os.chmod(old, 0o600)",
    }
    tests = f"""
        import os, pytest, socket, sqlite3
        new, old = "{outside}/new", "{outside}/old"
        @pytest.mark.parametrize("way", {[*operations.values()]}, ids={[*operations]})
        def test_it(way, monkeypatch):
            monkeypatch.chdir("{outside}")
            try:
                eval(way)
            except (OSError, sqlite3.Error):
                pytest.skip()
    """
    whole.write(test_it=tests)
    whole.run().expect_exit(1, f"writing to directory {outside}", failed=len(operations))


def test_its_own_temp_directory_is_none_of_the_hosts(whole):
    whole.write(
        test_it="""
        import os, pytest, tempfile
        def test_writes():
            assert os.listdir(directory := tempfile.mkdtemp()) == []
            open(f"{directory}/new", "w").close()
        def test_unrelated(): pytest.skip()
        """
    )
    assert "sandbox denials" not in whole.run().expect_exit(0, passed=1, skipped=1).text


def test_a_signal_interrupts_no_call_that_it_would_not_outside(whole):
    whole.write(
        test_it="""
        import os, signal, socket
        def test_it(tmp_path):
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
            try:
                for _ in range(500):
                    (tmp_path / "file").touch(), os.chmod(tmp_path, 0o700), os.utime(tmp_path)
                    os.unlink(tmp_path / "file")
                    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as it:
                        it.connect(server.getsockname())
                        assert it.getpeername() == server.getsockname()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        def test_port_zero():
            with socket.socket(type=socket.SOCK_DGRAM) as it:
                it.connect(("127.0.0.1", 0))
        """
    )
    whole.run().expect_exit(0, passed=2)


def test_the_summary_names_every_kind_of_change(whole):
    whole.write(
        dict.fromkeys(("a/f", "b/f", "edited", "replaced", "gone/f", "same"), "text"),
        test_it="""
        import os, shutil
        def test_it():
            os.rename("a", "t"), os.rename("b", "a"), os.rename("t", "b"), shutil.rmtree("gone")
            os.unlink("replaced"), os.mkdir("replaced"), open("edited", "a").write("more")
        """,
    )
    whole.run().expect_exit(
        0,
        "discarded: a/f, b/f, edited, replaced (",
        "in the sandbox: gone/f\n",
        "3 side effects",
    )


@pytest.mark.parametrize("mode", ["whole", "marked"])
@pytest.mark.parametrize("name", ["{}/beside", "{}/beside/test_far.py::test_it", "../beside"])
def test_a_path_beside_the_project(whole, mode, name):
    whole.mode = mode
    tests = "import pytest\n@pytest.mark.sandbox(env={'OWN': 'sandbox'})\ndef test_it(): ..."
    whole.write({"../beside/test_far.py": tests, "../beside/unnamed.py": ""})
    result = whole.run("-c", "pytest.ini", name.format(whole.path.parent)).expect_exit(0, passed=1)
    assert "sandbox denials" not in result.text
