"""Variables, files and identity during a simulation, and their restoration afterwards."""

import builtins
import getpass
import glob
import importlib.util
import os
import platform
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_sandbox import detect, simulate

WINDOWS = sys.platform == "win32"
pwd = None if WINDOWS else importlib.import_module("pwd")
HOME = "USERPROFILE" if WINDOWS else "HOME"
VENDOR = Path("/sys/class/dmi/id/sys_vendor")


def test_every_way_to_read_a_file(fake_provider, monkeypatch):
    fake_provider("aws")
    for spelling in (VENDOR, bytes(VENDOR), "/sys/devices/virtual/dmi/id/../id//sys_vendor"):
        with open(spelling) as file:
            assert file.read() == "Amazon EC2\n"
    assert VENDOR.is_file() and os.access(VENDOR, os.R_OK) and VENDOR.parent.is_dir()
    descriptor = os.open(VENDOR, os.O_RDONLY)
    assert os.read(descriptor, 6) == b"Amazon"
    os.close(descriptor)
    assert VENDOR in VENDOR.parent.iterdir()
    assert VENDOR in Path("/sys/class/dmi").rglob("*_vendor")
    assert VENDOR in map(Path, glob.glob("/sys/class/dm?/id/*"))
    monkeypatch.chdir("/")
    assert Path("sys/class/dmi/id/sys_vendor").read_bytes() == b"Amazon EC2\n"


def test_listings_show_simulated_files_and_not_hidden_ones(fake_provider, tmp_path):
    for name in ("real", "hidden"):
        (tmp_path / name).touch()
    fake_provider("docker", files={tmp_path / "hidden": None, tmp_path / "new/file": "text"})
    assert sorted(os.listdir(tmp_path)) == ["new", "real"]
    assert [names for _, _, names in os.walk(tmp_path)] == [["real"], ["file"]]
    assert {".dockerenv", Path.cwd().parts[1]} <= set(os.listdir("/"))
    with pytest.raises(FileNotFoundError):
        (tmp_path / "hidden").read_text()


def test_a_bare_name_is_hidden_in_the_working_directory(fake_provider, tmp_path, monkeypatch):
    (tmp_path / "Procfile").touch()
    monkeypatch.chdir(tmp_path)
    fake_provider("none", files={"Procfile": None})
    assert not os.path.exists("Procfile")


def test_the_real_machines_markers_are_gone(fake_provider, monkeypatch, tmp_path):
    (tmp_path / ".aws").mkdir()
    for name, value in ((HOME, str(tmp_path)), ("GITHUB_ACTIONS", "true"), ("KEPT", "yes")):
        monkeypatch.setenv(name, value)
    fake_provider("none")
    assert detect().layers == ()
    assert not os.path.exists("/.dockerenv") and not (tmp_path / ".aws").exists()
    assert os.environ["KEPT"] == "yes"


def test_a_real_daytona_account_is_gone_too(fake_provider, monkeypatch):
    monkeypatch.setenv(HOME, "/home/daytona")
    fake_provider("none", dirs=["/home/daytona"])
    assert (getpass.getuser(), detect().layers) == ("user", ())


def test_identity(fake_provider):
    fake_provider("daytona", "wsl", hostname="box")
    assert getpass.getuser() == os.getlogin() == "daytona"
    assert Path.home() == Path("~daytona").expanduser() == Path("/home/daytona")
    assert (
        socket.gethostname() == platform.node() == Path("/etc/hostname").read_text()[:-1] == "box"
    )
    if not WINDOWS:
        assert pwd.getpwuid(os.getuid()).pw_name == "daytona"
        assert "microsoft" in platform.release()


def test_writes_to_simulated_places_never_reach_the_disk():
    with simulate("none", user="nobody-real") as simulation:
        note = Path("~/.cache/note").expanduser()
        note.parent.mkdir(parents=True)
        note.write_text("kept in memory")
        simulation.fs.create_file("/etc/added-later", contents="later")
        assert (note.read_text(), Path("/etc/added-later").read_text()) == (
            "kept in memory",
            "later",
        )
    assert not os.path.exists("/home/nobody-real") and not os.path.exists("/etc/added-later")


def test_ordinary_work_goes_on(fake_provider, tmp_path, monkeypatch):
    fake_provider("e2b")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/keeps_open.py").write_text("class Reader:\n    open = open\n")
    if not WINDOWS:  # there it takes a privilege
        (tmp_path / "a/link").symlink_to("keeps_open.py")
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    shutil.rmtree(tmp_path / "a")
    shutil.copy("/.e2b", tmp_path / "copy")
    monkeypatch.syspath_prepend(tmp_path / "b")
    with importlib.import_module("keeps_open").Reader().open(tmp_path / "copy") as file:
        assert file.readline().startswith("ENV_ID=")
    del sys.modules["keeps_open"]
    echo = "echo %E2B_SANDBOX%" if WINDOWS else "echo $E2B_SANDBOX"
    assert subprocess.check_output(echo, shell=True, text=True) == "true\n"


def test_modules_are_stubbed_beside_the_real_ones():
    with simulate("colab", modules=["acme.sdk.runtime"]):
        assert "google.colab" in sys.modules and importlib.util.find_spec("google.colab")
        import google.auth
        from acme.sdk import runtime
        from google import colab

        assert (runtime.__name__, colab.__name__) == ("acme.sdk.runtime", "google.colab")
        assert callable(google.auth.default)
    assert not {"google.colab", "acme", "acme.sdk"} & set(sys.modules)
    assert not hasattr(google, "colab")


def capture_state():
    modules = filter(None, (os, os.path, builtins, socket, socket.socket, pwd))
    functions = [{k: v for k, v in vars(module).items() if callable(v)} for module in modules]
    return functions, dict(os.environ), detect(), platform.node(), len(os.supports_fd)


def test_everything_is_restored_even_after_an_error():
    before = capture_state()
    with pytest.raises(ZeroDivisionError), simulate("github-codespaces"):
        patched_stat = os.stat
        with simulate("gcp"):
            assert detect().layers == ("gcp",)
        assert detect().layers == ("github-codespaces", "docker", "azure")
        raise ZeroDivisionError
    assert capture_state() == before
    assert patched_stat(__file__) == os.stat(__file__)


def test_with_pyfakefs_own_fixture(fs):
    fs.create_file("/.dockerenv")
    fs.create_file("/mine")
    before = sorted(os.listdir("/"))
    with simulate("kubernetes", "aws") as simulation:
        assert simulation.fs is fs and os.path.exists("/mine")
        assert detect(identifiers=True).metadata["namespace"] == "example"
        assert detect(network=True).layers == ("kubernetes", "aws")
    assert sorted(os.listdir("/")) == before


def test_fixtures_in_a_users_project(pytester):
    pytester.makeini("[pytest]\nsandbox_profiles = profiles")
    pytester.makefile(
        ".toml",
        **{
            "profiles/acme": 'version = 1\nprovider = "acme"\nextends = ["base"]',
            "profiles/acme-client": 'version = 1\nresembles = "acme"',
            "more/base": 'version = 1\n[env]\nACME = "1"',
        },
    )
    pytester.makeconftest("def pytest_sandbox_profiles():\n    return ['more/base.toml']")
    pytester.makepyfile("""
        import os, pytest, pytest_sandbox

        def test_each(each_provider):
            assert (each_provider.provider, os.environ["ACME"]) == ("acme", "1")

        def test_lookalike(each_lookalike):
            assert each_lookalike.resembles == "acme"

        @pytest.mark.parametrize("each_provider", ["acme"], indirect=True)
        def test_chosen(each_provider, fs):
            assert os.path.exists("/proc/1/cgroup")

        def test_acme_with_monkeypatch(monkeypatch, fake_provider):
            monkeypatch.setenv("FLY_REGION", "mine")
            fake_provider("acme")
            monkeypatch.delenv("ACME")

        def test_acme_left_nothing():
            assert not {"ACME", "FLY_REGION"} & set(os.environ)
            with pytest_sandbox.simulate("acme") as simulation:
                assert simulation.provider == "acme"
    """)
    pytester.runpytest_subprocess("-k", "acme", "-p", "fakefs").assert_outcomes(passed=5)


def test_a_missing_extra_gives_the_install_command():
    code = "import sys, pytest_sandbox; sys.modules['respx'] = None; pytest_sandbox.simulate('e2b')"
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'pytest-sandbox[simulate]'" in failed.stderr
