"""Denials are reported, and never turn a failing suite into a passing one."""

import json
import socket
import sys

import pytest

from tests import standins
from tests.runner.project import get_suggestion
from tests.test_docs import read_code_blocks

pytestmark = pytest.mark.sandbox(provider="host")

SECRET = "postgres://user:hunter2@db"
OK = "def test_ok(): ..."
NEEDS_DB = """
import os, pytest
@pytest.mark.skipif(not os.getenv("DB_URL"), reason="no database")
def test_db(): ...
"""
FAILS_THE_RUN = "ERROR: results may differ"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def whole(whole):
    whole.env |= {"DB_URL": SECRET, "UNRELATED": "x"}
    return whole


def test_a_skip_is_an_error_until_either_line_is_pasted(project):
    project.env |= {"DB_URL": SECRET, "UNRELATED": "x"}
    project.write({"pytest.ini": "[pytest]\nsandbox_env = OTHER\n"}, test_it=NEEDS_DB)
    result = project.run().expect_exit(1, "variable DB_URL, requested at test_it.py:2", error=1)
    assert "hunter2" not in result.text and "UNRELATED" not in result.text
    for heading, counts in (("To allow", {"passed": 1}), ("Or, to keep blocking", {"skipped": 1})):
        project.write({"pytest.ini": f"[pytest]\n{get_suggestion(result, heading)}"})
        assert "sandbox denials" not in project.run("--strict-config").expect_exit(0, **counts).text
    assert get_suggestion(result, "To allow").split() == ["sandbox_env", "=", "OTHER", "DB_URL"]


def test_advice_is_in_the_users_syntax(whole, mixed, only_native):
    mixed.env = whole.env
    whole.write(test_it=NEEDS_DB.replace("def ", "@pytest.mark.sandbox\ndef "))
    assert get_suggestion(whole.run("--sandbox-env=A"), "To allow") == "--sandbox-env=DB_URL\n"
    assert get_suggestion(mixed.run(), "To allow") == "env=['DB_URL']\n"
    (whole.path / "pytest.ini").unlink()
    whole.write({"pyproject.toml": "[tool.pytest.ini_options]"})
    assert get_suggestion(whole.run(), "Or, to keep blocking") == 'sandbox_hide = ["env:DB_URL"]\n'


@pytest.mark.parametrize(
    ("argument", "counts"), [("hide='env:DB_*'", {"skipped": 1}), ("env='DB_URL'", {"passed": 1})]
)
def test_a_marker_settles_what_its_module_asked_for(project, argument, counts):
    project.env["DB_URL"] = SECRET
    project.write(test_it=NEEDS_DB.replace("def ", f"@pytest.mark.sandbox({argument})\ndef "))
    project.run("--sandbox-allow=env").expect_exit(0, **counts)


def test_every_way_to_ask_for_a_variable(whole):
    lookups = {
        "GET": "os.environ.get('GET')",
        "IN": "'IN' in os.environ",
        "BYTES": "os.environb.get(b'BYTES')",
        "DEFAULT": "os.environ.setdefault('DEFAULT', 'x')",
        "BUILT": "os.getenv('built'.upper())",
        "COPY": "os.environ.copy().get('COPY')",
        "PREFIX_A": "[it for it in os.environ if it.startswith('PREFIX_')]",
        "EXPANDED": "os.path.expandvars('/${EXPANDED}/x')",
        "THREAD": "ThreadPoolExecutor().submit(lambda: os.getenv('THREAD')).result()",
        "LIBRARY": "settings.read('LIBRARY')",
        "PATCHED": "monkeypatch.setenv('PATCHED', os.getenv('PATCHED', ''))",
        "APP_SUFFIX": "settings.prefixed('SUFFIX')",
        "IMPLIED": "settings.read()",
    }
    whole.env |= dict.fromkeys(lookups, "x")
    library = """
        import os
        def read(name="IMPLIED"): os.getenv(name)
        def prefixed(name): read("APP_" + name)
        """
    lines = ["import os, settings", "from concurrent.futures import ThreadPoolExecutor"]
    lines += (f"def test_{name}(monkeypatch): {lookup}" for name, lookup in lookups.items())
    whole.write({"site-packages/lib/settings.py": library}, test_it="\n".join(lines))
    result = whole.run("-o", "pythonpath=site-packages/lib").expect_exit(
        1, FAILS_THE_RUN, passed=len(lookups)
    )
    assert get_suggestion(result, "To allow").split()[2:] == list(lookups)


def test_what_would_be_missing_under_plain_pytest_too_is_no_denial(whole):
    with socket.create_server(("127.0.0.1", 0)) as server:
        closed = server.getsockname()[1]
    whole.env |= dict.fromkeys(("A", "B", "C", "D", "E"), "x")
    whole.write(
        {"data.txt": "", ".env": ""},
        conftest="import os\nos.environ.pop('A', None)",
        test_it=f"""
        import glob, os, pytest, shutil, socket
        from unittest import mock
        def test_absent():
            assert not (os.getenv("ABSENT") or shutil.which("absent") or os.path.exists("absent"))
            assert socket.socket().connect_ex(("127.0.0.1", {closed}))
            pytest.skip("nothing is there")
        def test_popped(): assert not os.getenv("A")
        def test_removed(monkeypatch):
            monkeypatch.delenv("B", raising=False)
            assert not os.getenv("B")
        def test_set(monkeypatch): monkeypatch.setenv("C", "1")
        @mock.patch.dict(os.environ, clear=True)
        def test_emptied(): assert not os.getenv("D")
        def test_saved():
            old, os.environ["E"] = os.getenv("E"), "1"
            del os.environ["E"]
        def test_deleted():
            os.remove("data.txt")
            assert not os.path.exists("data.txt")
        def test_listing(): assert glob.glob("*.py") and os.listdir()
        """,
    )
    result = whole.run().expect_exit(
        0, "deleted only in the sandbox: data.txt", passed=7, skipped=1
    )
    assert "sandbox denials" not in result.text and "keep with" not in result.text


def test_removing_a_hidden_file_that_is_not_there_is_no_denial(whole):
    whole.write(
        {".env": "KEY=secret"},
        test_it="import pathlib\ndef test_it(): pathlib.Path('.env').unlink(missing_ok=True)",
    )
    assert "sandbox denials" not in whole.run().expect_exit(0, passed=1).text


def test_a_removal_ends_with_its_test(whole):
    whole.write(
        test_it="""
        import os
        def test_a(monkeypatch): monkeypatch.delenv("DB_URL", raising=False)
        def test_b(): os.getenv("DB_URL")
        """
    )
    whole.run().expect_exit(1, "test_it.py:3\n      test_it.py::test_b\n", passed=2)


def test_a_librarys_probe_is_only_listed(whole, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / ".sdkrc").touch()
    whole.env["HOME"] = str(home)
    probe = "os.getenv('DB_URL'), os.path.exists(os.path.expanduser('~/.sdkrc'))"
    whole.write(
        {"site-packages/lib/sdk.py": f"import os\ndef client(): {probe}\nclient()"},
        test_it="""
        import pytest, sdk
        def test_it(): sdk.client()
        @pytest.mark.skipif(True, reason="another system")
        def test_skipped(): ...
        @pytest.mark.xfail
        def test_known_bug(): assert sdk.client()
        """,
    )
    listed = "no effect on results: variable DB_URL, file ~/.sdkrc"
    whole.run("-o", "pythonpath=site-packages/lib").expect_exit(
        0, listed, passed=1, skipped=1, xfailed=1
    )


def test_skips_for_want_of_anything(project, port, tmp_path):
    (data := tmp_path / "data.csv").touch()
    project.write(
        {".env": ""},
        test_it=f"""
        import asyncio, os, pytest, socket
        @pytest.fixture(scope="module")
        def cache():
            if socket.socket().connect_ex(("127.0.0.1", {port})): pytest.skip()
        def test_file():
            try: open({str(data)!r})
            except OSError: pytest.skip()
        def test_hidden(): os.access(".env", os.R_OK) or pytest.xfail()
        def test_async():
            try: asyncio.run(asyncio.open_connection("127.0.0.1", {port}))
            except OSError: pytest.skip()
        def test_cache(cache): ...
        def test_cache_again(cache): ...
        """,
    )
    names = (f"blocked {data}", "xfailed after the sandbox blocked .env", f"port {port}")
    project.run().expect_exit(1, *names, failed=3, error=2)
    project.run("--sandbox-hide=*").expect_exit(0, skipped=4, xfailed=1)


GLOB = """
import pathlib, pytest
@pytest.mark.parametrize("path", sorted(pathlib.Path("{}").glob("{}")))
def test_it(path): ...
"""
IMPORT = "import pytest, sys\nsys.path.append('../beside')\npytest.importorskip('test_far')"
SHRINKING = {
    "a hidden case": ({"cases/a.env": "", "test_it.py": GLOB.format("cases", "*.env")}, "a.env"),
    "a link": ({"test_it.py": GLOB.format("link", "*.py")}, "directory link"),
    "a sibling": ({"test_it.py": GLOB.format("../beside", "*.py")}, "/beside"),
    "a glob from above": ({"test_it.py": GLOB.format("..", "*/test_far.py")}, "/beside"),
    "a popped setting": ({"test_it.py": "import os\nURL = os.environ.pop('DB_URL', 0)"}, "DB_URL"),
    "an import": ({"test_it.py": IMPORT}, "/beside/test_far.py"),
    "tests behind a link": ({}, "directory link"),
    "a conftest": (
        {"conftest.py": "import os\ncollect_ignore = [os.getenv('DB_URL', '')]"},
        "DB_URL",
    ),
}


@pytest.mark.parametrize(("files", "named"), SHRINKING.values(), ids=SHRINKING)
def test_a_collection_that_may_have_shrunk_fails_the_run(whole, files, named):
    whole.write({"../beside/test_far.py": OK, "test_ok.py": OK} | files)
    if "link" in named:
        (whole.path / "link").symlink_to("../beside")
    result = whole.run(*(["--ignore=link"] if files else []))
    assert result.code and named in result.out.partition(FAILS_THE_RUN)[2], result.text


def test_what_lies_beside_the_project_runs_when_it_is_named(whole, provider):
    whole.write({"../beside/test_far.py": OK, "../data/a.txt": "", "test_ok.py": OK})
    whole.write({"pytest.ini": "[pytest]\ntestpaths = . ../bes*"})
    (whole.path / "data").symlink_to("../data")  # it holds no test
    whole.run().expect_exit(0, passed=2)
    whole.run("../beside/test_far.py::test_ok", "-c", "pytest.ini").expect_exit(0, passed=1)


def test_an_ignored_file_that_was_not_sent(whole, provider):
    whole.write(
        {".gitignore": "data\nlocal_settings.py\n", "data/big.csv": "", "local_settings.py": ""},
        test_it="""
        import os
        try: import local_settings
        except ImportError: pass
        def test_it(): os.path.exists("data/big.csv")
        """,
    )
    whole.commit_files()
    if provider in (*standins.NAMES, "kubernetes"):
        whole.run().expect_exit(1, "file local_settings.py", "file data/big.csv", passed=1)
    else:
        whole.run().expect_exit(0, passed=1)


def test_a_conftest_that_fails(whole):
    whole.write(conftest="import os\nos.environ['DB_URL']")
    whole.run().expect_exit(4, "sandbox_env = DB_URL")


def test_under_xdist(mixed, only_native):
    mixed.env["DB_URL"] = SECRET
    mixed.plugins.append("xdist")
    mixed.write(
        test_it="import os, pytest\n@pytest.mark.sandbox\ndef test_it(): os.getenv('DB_URL')"
    )
    mixed.run("-n1").expect_exit(1, FAILS_THE_RUN, passed=1)


def test_the_audit_and_the_reports(whole):
    whole.env |= {"USED": "hunter2", "UNUSED": "x", "KEY": "hunter2"}
    whole.write(
        {".env": ""},
        test_it="""
        import os
        def test_a(): os.getenv("USED"), open(".env"), os.getenv("KEY")
        def test_b(): os.getenv("DB_URL"), os.environ.copy()
        """,
    )
    reports = [f"--sandbox-report=report.{suffix}" for suffix in ("json", "md", "html")]
    flags = ["--sandbox-env=*USED", "--sandbox-read=.env", "--sandbox-hide=env:KEY", *reports]
    result = whole.run("--sandbox-audit", *flags).expect_exit(
        1, "Allowed and used:", "KEY (accepted by `hide`)"
    )
    report = json.loads((whole.path / "report.json").read_text())
    assert not report["passed"]
    assert {
        denial["name"]: (denial["effect"], denial["tests"])
        for denial in report["columns"][0]["denials"]
    } == {
        "DB_URL": ("diverged", ["test_it.py::test_b"]),
        "KEY": ("hidden", ["test_it.py::test_a"]),
        "USED": ("allowed", ["test_it.py::test_a"]),
        ".env": ("allowed", ["test_it.py::test_a"]),
    }
    for text in (result.text, *(path.read_text() for path in whole.path.glob("report.*"))):
        assert "DB_URL" in text and "hunter2" not in text


def test_watching_changes_nothing_that_a_test_can_see(whole):
    whole.write(
        test_it="""
        import copy, inspect, io, os, pickle, shutil, subprocess, traceback, pytest
        class Opener: open, stat = open, os.stat
        def test_functions():
            assert Opener().stat(".") and Opener().open(__file__).close() is None
            assert open is io.open and inspect.isbuiltin(open) and "built-in" in repr(open)
            assert pickle.loads(pickle.dumps(os.listdir)) is os.listdir
            assert os.stat in os.supports_dir_fd and shutil.rmtree.avoids_symlink_attacks
            assert "shell" in inspect.signature(subprocess.Popen).parameters
            assert copy.deepcopy(os.environ) == os.environ
        def test_tracebacks():
            with pytest.raises(OSError) as raised: open("absent")
            assert len(traceback.extract_tb(raised.tb)) == 1 and not raised.value.__context__
        def test_failure(): subprocess.run(["absent"])
        def test_variable(): os.environ["ABSENT"]
        """
    )
    whole.run("--tb=native").expect_exit(1, passed=2, failed=2)
    assert "lookups" not in whole.run("--full-trace").out


def test_a_flood_of_lookups_hides_no_other_kind(whole, only_native):
    whole.write(
        test_it="""
        import os, tracemalloc
        def test_it():
            for number in range(12_000): os.path.exists(f"absent{number}")
            tracemalloc.start()
            for number in range(3_000): os.path.exists(f"other{number}")
            assert tracemalloc.get_traced_memory()[0] < 100_000
            os.getenv("DB_URL")
        """
    )
    whole.run().expect_exit(1, "variable DB_URL", passed=1)


@pytest.mark.usefixtures("only_native", "private_root")
def test_what_a_simulation_removes_is_no_denial(whole):
    whole.env["KUBERNETES_PORT"] = "x"
    whole.write(
        test_it="""
        import os, pytest
        def test_in_process(fake_provider): fake_provider("e2b"), os.getenv("KUBERNETES_PORT")
        @pytest.mark.sandbox(simulate="e2b")
        def test_real(): os.getenv("KUBERNETES_PORT")
        """
    )
    whole.run().expect_exit(0, passed=2)


def test_a_skip_because_another_process_was_refused(whole, port):
    connect = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
    whole.write(
        test_it=f"""
        import pytest, subprocess, sys
        def test_it():
            if subprocess.run([sys.executable, "-Sc", {connect!r}]).returncode: pytest.skip()
        """
    )
    whole.run().expect_exit(
        1, f"port {port}, requested at a command", "\n      test_it.py::test_it\n"
    )


def test_the_run_command_lists_refusals_and_keeps_the_status(whole, port, only_native):
    connect = f"import socket; socket.socket().connect_ex(('127.0.0.1', {port}))"
    command = ["-m", "pytest_sandbox", "run", "--report=r.json", "--", "python", "-c", connect]
    whole.run_command([sys.executable, *command]).expect_exit(0, f"--host-ports={port}")
    denials = json.loads((whole.path / "r.json").read_text())["denials"]
    assert denials == [{"kind": "host_ports", "name": str(port)}]


def test_one_tests_marker_does_not_answer_for_the_others(whole):
    marked = "import pytest\n@pytest.mark.sandbox(hide='env')\n" + OK
    whole.write(conftest="import os\nos.getenv('DB_URL')", test_a=marked, test_b=OK)
    whole.run().expect_exit(1, "variable DB_URL", passed=2)


def test_a_skip_on_what_an_earlier_test_found(whole, port):
    whole.write(
        test_it=f"""
        import functools, pytest, socket
        @functools.cache
        def is_up(): return not socket.socket().connect_ex(("127.0.0.1", {port}))
        def test_unrelated(): pytest.skip("not written yet")
        def test_optional(): is_up()
        def test_needs_it(): is_up() or pytest.skip()
        """
    )
    whole.run("-k", "not needs").expect_exit(0, passed=1, skipped=1, deselected=1)
    whole.run().expect_exit(1, FAILS_THE_RUN, "test_it.py::test_needs_it\n", passed=1, skipped=2)


def test_ordinary_use_of_directories_is_no_denial(whole, tmp_path):
    (tmp_path / "home/.cache/app").mkdir(parents=True)
    whole.env["HOME"] = str(tmp_path / "home")
    whole.write(
        {"certs/id_rsa": ""},
        test_it="""
        import os, pathlib
        pathlib.Path("~/.cache/other/absent").expanduser().resolve()
        if not os.path.exists(cache := os.path.expanduser("~/.cache/app")): os.makedirs(cache)
        def test_lint(): [it for *_, names in os.walk(".") for it in names if it.endswith(".py")]
        """,
    )
    assert "sandbox denials" not in whole.run().expect_exit(0, passed=1).text


def test_an_unfiltered_listing_fails_the_run_only_for_a_named_directory(whole):
    whole.write(
        {"credentials.json": "{}", "certs/id_rsa": ""},
        test_tree="""
        import os, shutil
        def test_walk(): [*os.walk(".")]
        def test_copy(tmp_path): shutil.copytree(".", tmp_path / "copy")
        """,
        test_named="import os\ndef test_each(): os.listdir('certs')",
    )
    result = whole.run().expect_exit(1, "sandbox_hide = read:certs/id_rsa\n", passed=3)
    assert "test_named.py::test_each" in result.out


def test_a_default_encoding_is_blamed_on_the_test(whole, only_native):
    whole.env["PYTHONWARNDEFAULTENCODING"] = "1"
    whole.write(test_it="def test_it(): open(__file__).close()")
    whole.run("-W", "error::EncodingWarning:test_it").expect_exit(1, failed=1)


def test_a_host_path_fails_the_run_only_if_the_project_names_it(whole, tmp_path, provider):
    command = "git config user.name" if provider == "native" else "true"  # the image has no git
    whole.env["HOME"] = str(tmp_path / "home")
    whole.write(
        {
            "../home/samples/a.txt": "",
            "../home/models/a.bin": "",
            "../home/.sdk/config": "",
            "../home/.config/git/config": "",
            "site-packages/lib/sdk.py": """
                import os
                def is_configured(): return os.path.isdir(os.path.expanduser("~/.sdk"))
                def has_models(): return os.path.isdir(os.path.expanduser("~/models"))
                """,
        },
        test_paths=f"""
        import glob, os, pytest, sdk
        def test_git(): os.system({command!r}), pytest.skip("unrelated")
        def test_loop(): [open(path) for path in glob.glob(os.path.expanduser("~/samples/*"))]
        def test_probe(): sdk.is_configured()
        def test_skip(): sdk.has_models() or pytest.skip()
        """,
    )
    result = whole.run("-o", "pythonpath=site-packages/lib", "-k", "not skip")
    result.expect_exit(1, "directory ~/samples", passed=2, skipped=1, deselected=1)
    assert "run failed by sandbox denials" in result.out.splitlines()[-1]
    assert "~/.sdk" not in result.out and "~/.config" not in result.out
    whole.run("-o", "pythonpath=site-packages/lib", "-k", "skip").expect_exit(
        1, "directory ~/models"
    )


def test_comparison_with_the_host_names_each_denial(mixed, only_native):
    mixed.env["DB_URL"] = SECRET
    mixed.write(test_db="import os\ndef test_db(): os.environ['DB_URL']", test_ok=OK)
    documented = read_code_blocks("docs/getting-started.md", "console")[0].splitlines()
    mixed.env["COLUMNS"] = "80"
    mixed.run_bare(documented[0].split()[-1]).expect_exit(1, "\n".join(documented[1:]))
