"""pytest's own features give the same output and exit status with and without a sandbox."""

import platform
import re

import pytest

from tests.waiting import read_until

pytestmark = pytest.mark.sandbox(provider="host")
needs_subtests = pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with 9.0")

OUTCOMES = """
    import logging, sys, unittest, warnings
    import pytest

    @pytest.mark.parametrize("n", [1, 2, pytest.param(3, marks=pytest.mark.xfail(reason="odd"))])
    def test_numbers(n):
        print("out", n)
        print("err", n, file=sys.stderr)
        logging.warning("log %s", n)
        assert {"n": n} == {"n": 1}

    @pytest.mark.skip(reason="not today")
    def test_skipped(): ...

    def test_skips_itself():
        pytest.skip("changed my mind")

    @pytest.mark.xfail
    def test_xpass(): ...

    @pytest.mark.xfail(strict=True)
    def test_strict_xpass(): ...

    @pytest.fixture
    def broken():
        raise KeyError("setup") from ValueError("cause")

    @pytest.fixture
    def leaky():
        yield
        raise OSError("teardown")

    def test_setup_error(broken): ...
    def test_teardown_error(leaky): ...

    def test_group():
        raise ExceptionGroup("both", [ValueError(1), TypeError(2)])

    def test_no_traceback():
        pytest.fail("reprcrash and reprtraceback are only words", pytrace=False)

    def test_warns():
        warnings.warn("old", DeprecationWarning)

    def test_helpers(capsys, caplog, tmp_path):
        print("hello")
        logging.error("logged")
        (tmp_path / "file").write_text("x")
        assert (capsys.readouterr().out, caplog.messages) == ("hello\\n", ["logged"])

    class TestCase(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.ready = True
        def test_ready(self):
            self.assertTrue(self.ready)
        @unittest.expectedFailure
        def test_expected(self):
            self.fail()
"""
FIVE = """
    import pytest
    def test_a(): ...
    def test_b(): assert 0
    @pytest.mark.slow
    def test_c(): ...
    def test_d(): assert 0
    def test_e(): ...
"""
SCOPES = """
    import os, pytest

    def scoped(scope):
        @pytest.fixture(scope=scope, name=scope + "_wide")
        def fixture():
            where = "inside" if "PYTEST_SANDBOX" in os.environ else "host"
            print(f"\\n<up {scope} {where}>")
            yield
            print(f"\\n<down {scope} {where}>")
        return fixture

    a, b, c, d, e = map(scoped, ["session", "package", "module", "class", "function"])

    @pytest.fixture
    def everything(session_wide, package_wide, module_wide, class_wide, function_wide): ...
"""


@pytest.mark.parametrize(
    "flags",
    [["-rA"], ["-v", "--tb=short", "--durations=0", "--durations-min=9"], ["-q", "--tb=line"]],
)
def test_every_outcome(project, flags):
    project.write(test_it=OUTCOMES)
    project.assert_same_as_plain(*flags).expect_exit(1, "DeprecationWarning: old")


@pytest.mark.parametrize(
    "flags", [["-x"], ["--maxfail=2"], ["-k", "a or e"], ["-m", "slow"], ["test_it.py::test_c"]]
)
def test_selection_and_stopping(project, flags):
    project.write({"pytest.ini": "[pytest]\nmarkers = slow"}, test_it=FIVE)
    project.assert_same_as_plain("-v", *flags)


@pytest.mark.parametrize(
    "flags",
    [
        ["--collect-only"],
        ["--collect-only", "-q"],
        ["-k", "nothing"],
        ["absent.py"],
        ["--fixtures"],
    ],
)
def test_runs_without_tests(project, flags):
    project.write({"pytest.ini": "[pytest]\nmarkers = slow"}, test_it=FIVE)
    sandboxed, plain = project.run(*flags), project.run_plain(*flags)
    assert sandboxed.code == plain.code
    if flags == ["--fixtures"]:  # which shows where packages are, relative to the project
        sandboxed.expect_exit(0, "tmp_path -- ")
    else:
        assert sandboxed.comparable == plain.comparable
    assert plain.err in sandboxed.err


@pytest.mark.parametrize("flags", [[], ["-x"], ["--continue-on-collection-errors"]])
def test_collection_errors(project, flags):
    project.write(
        test_a="raise ValueError('at import')",
        test_b="import pytest; pytest.skip('whole file', allow_module_level=True)",
        test_c="def test_fine(): ...",
    )
    project.assert_same_as_plain("-rA", *flags, ran="continue" in "".join(flags))


def test_last_failed_and_failed_first(project):
    project.write({"pytest.ini": "[pytest]\nmarkers = slow"}, test_it=FIVE)
    project.run().expect_exit(1, failed=2, passed=3)
    project.assert_same_as_plain("-v", "--lf").expect_exit(1, "rerun previous 2 failures")
    project.assert_same_as_plain("-v", "--ff").expect_exit(1, failed=2, passed=3)


def test_stepwise(project):
    project.write({"pytest.ini": "[pytest]\nmarkers = slow"}, test_it=FIVE)
    project.run("--sw").expect_exit(2, "continuing from this test", failed=1, passed=1)
    project.write(test_it=FIVE.replace("test_b(): assert 0", "test_b(): assert 1 + 1"))
    project.run("--sw").expect_exit(2, "skipping 1 already", failed=1, passed=2, deselected=1)
    project.run("--sw-skip").expect_exit(1, failed=1, passed=1, deselected=3)


def test_values_in_the_cache_persist(project):
    project.write(
        test_it="""
        def test_it(cache):
            cache.set("a/n", n := cache.get("a/n", 0) + 1)
            print("run", n)
        """
    )
    project.run("-s").expect_exit(0, "run 1")
    project.run("-s").expect_exit(0, "run 2")
    project.run_plain("-s").expect_exit(0, "run 3")


def test_fixtures_of_every_scope(project):
    tests = """
        def test_one(everything): ...
        class TestIt:
            def test_two(self, everything): ...
            def test_three(self, everything): ...
    """
    project.write(
        {
            "pkg/__init__.py": "",
            "pkg/conftest.py": SCOPES,
            "pkg/test_a.py": tests,
            "pkg/test_b.py": tests,
        }
    )
    sandboxed, plain = project.run("-s"), project.run_plain("-s")
    assert sandboxed.comparable == plain.comparable.replace(" host>", " inside>")
    assert sandboxed.out.count("<up module inside>") == 2


def test_fixtures_when_host_and_sandbox_alternate(mixed):
    tests = """
        import pytest
        def test_1(everything): ...
        @pytest.mark.sandbox
        def test_2(everything): ...
        def test_3(everything): ...
        @pytest.mark.sandbox
        def test_4(everything): ...
    """
    mixed.write(conftest=SCOPES, test_a=tests, test_b=tests)
    result = mixed.run("-sv").expect_exit(0, passed=8)
    assert re.findall(r"test_(\w)\.py::test_(\d)", result.out) == [
        (f, n) for f in "ab" for n in "1234"
    ]
    for where in ("host", "inside"):
        steps = re.findall(rf"<(\w+ (?:session|module)) {where}>", result.out)
        module = ["up module", "down module"]
        assert steps == ["up session", *module, *module, "down session"]


def test_a_stop_on_the_host_tears_the_sandbox_down(mixed):
    mixed.write(
        test_it="""
        import pytest
        @pytest.fixture(scope="session")
        def broken():
            yield
            raise OSError("late teardown")
        @pytest.mark.sandbox
        def test_1(broken): ...
        def test_2(): assert 0
        @pytest.mark.sandbox
        def test_3(broken): ...
        """
    )
    mixed.run("-x").expect_exit(1, "late teardown", passed=1, failed=1, error=1)


def test_doctests_and_async_tests_run_inside(project):
    project.plugins.append("asyncio")
    project.write(
        {"guide.txt": ">>> import os\n>>> 'PYTEST_SANDBOX' in os.environ\nTrue\n"},
        test_it='''
        """
        >>> "PYTEST_SANDBOX" in os.environ
        True
        """
        import os, unittest, pytest

        @pytest.mark.asyncio
        async def test_async():
            assert "PYTEST_SANDBOX" in os.environ

        class TestAsync(unittest.IsolatedAsyncioTestCase):
            async def test_it(self):
                assert "PYTEST_SANDBOX" in os.environ

        def wrong():
            """
            >>> 1 + 1
            3
            """
        ''',
    )
    result = project.run("--doctest-modules", "--doctest-glob=*.txt")
    result.expect_exit(1, "Expected:\n    3\nGot:\n    2", passed=4, failed=1)


@needs_subtests
@pytest.mark.parametrize("flags", [[], ["-v"], ["--maxfail=3"]])
def test_subtests(project, flags):
    project.write(
        test_it="""
        import unittest
        def test_fixture(subtests):
            for n in range(3):
                with subtests.test("case", n=n):
                    assert n == 1
        def test_between(): ...
        class TestIt(unittest.TestCase):
            def test_method(self):
                for word in ("a", "b"):
                    with self.subTest(word=word):
                        self.assertEqual(word, "a")
        def test_last(): ...
        """
    )
    # With -s, because plain pytest captures its own progress letter for a unittest subtest.
    project.assert_same_as_plain("-s", *flags).expect_exit(1)
    project.run(*flags).expect_exit(1, "contains 2 failed subtests", "SUBFAILED(word='b')")


@pytest.mark.parametrize("flags", [[], ["-W", "error::UserWarning"]])
def test_warnings(project, flags):
    project.write(
        {"pytest.ini": "[pytest]\nfilterwarnings = ignore:quiet"},
        test_it="""
        import warnings
        warnings.warn("at import", FutureWarning)
        class Custom(UserWarning):
            def __init__(self, code, *, detail):
                super().__init__(f"{code}: {detail}")
        def test_it():
            warnings.warn("quiet", FutureWarning)
            warnings.warn(Custom(7, detail="seven"))
        """,
    )
    project.assert_same_as_plain(*flags)


def test_junit(project):
    project.write(
        {"pytest.ini": "[pytest]\njunit_family = xunit1\njunit_logging = all"},
        test_it=OUTCOMES,
        test_properties="""
        def test_it(record_property, record_testsuite_property, record_xml_attribute):
            record_property("pair", (1, 2))
            record_property("table", {"a": [1.5, None], 3: b"x"})
            record_testsuite_property("suite", "wide")
            record_xml_attribute("assertions", 9)
        """,
    )
    project.run("--junitxml=out/sandboxed.xml").expect_exit(1)
    project.run_plain("--junitxml=out/plain.xml").expect_exit(1)

    def read_normalized(name):
        text = (project.path / "out" / name).read_text()
        text = re.sub(r'<property name="sandbox[^>]*>', "", text).replace(
            "<properties></properties>", ""
        )
        return re.sub(r' (time|timestamp|hostname)="[^"]*"|0x[0-9a-f]+', "", text)

    assert read_normalized("sandboxed.xml") == read_normalized("plain.xml")


def test_options_ini_keys_and_summaries_from_a_conftest(project):
    project.write(
        {"pytest.ini": "[pytest]\naddopts = --strict-config\nflavour = mint"},
        conftest="""
        def pytest_addoption(parser):
            parser.addoption("--size")
            parser.addoption("--fast", action="store_true")
            parser.addini("flavour", "")
        def pytest_report_header(config):
            return ["size: " + config.getoption("size")]
        def pytest_report_collectionfinish(items):
            return f"{len(items)} on the menu"
        def pytest_report_teststatus(report):
            if report.when == "call" and report.passed:
                return "passed", "+", ("TASTY", {"green": True})
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.section("menu")
            terminalreporter.line(f"{len(terminalreporter.stats['passed'])} served")
        def pytest_sessionfinish(session):
            session.exitstatus = 42
        """,
        test_it="""
        def test_it(pytestconfig):
            assert pytestconfig.getoption("size") == "large" and pytestconfig.getoption("fast")
            assert pytestconfig.getini("flavour") == "mint"
        """,
    )
    project.assert_same_as_plain("--size", "large", "--fast", "-v").expect_exit(
        42, "1 served", "TASTY"
    )
    project.run("--sise=large").expect_exit(4, "unrecognized arguments: --sise=large")


def test_a_summary_of_what_only_the_sandbox_saw(project):
    project.write(
        conftest="""
        import pytest
        used = []
        @pytest.fixture
        def counted(): used.append(1)
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.line(f"used {len(used)} times")
        """,
        test_it="def test_a(counted): ...\ndef test_b(counted): ...",
    )
    project.run().expect_exit(0, "used 2 times")


def test_a_broken_conftest_or_configuration(whole):
    whole.write(conftest="import absent_module", test_it="def test_it(): ...")
    whole.run().expect_exit(4, "ImportError while loading conftest", "absent_module")
    whole.write(conftest="def pytest_sessionstart(): 1 / 0")
    whole.run().expect_exit(3, "INTERNALERROR", "ZeroDivisionError")
    whole.write({"pytest.ini": "[pytest]\naddopts = --strict-config\nnonsense = 1"}, conftest="")
    assert whole.run().expect_exit(4).text.count("Unknown config option: nonsense") == 1


def test_uncaptured_output_keeps_its_place(project):
    project.write(
        test_it="""
        import os, pytest, subprocess, sys
        @pytest.mark.parametrize("n", range(30))
        def test_it(n):
            print("print", n, end="", flush=True)
            os.write(1, b" raw")
            os.write(2, b"error stream")
        def test_input():
            assert input() == "typed"
        """
    )
    result = project.assert_same_as_plain("-s", input="typed\n").expect_exit(0)
    assert result.err.count("error stream") == 30


def test_setup_show_and_live_logs(project):
    project.write(test_it="import logging\ndef test_it(monkeypatch): logging.warning('live')")
    project.assert_same_as_plain("--setup-show")
    project.run("-o", "log_cli=true", "--log-file=logs/run.log").expect_exit(0, "live log call")
    assert (project.path / "logs/run.log").read_text().count("live") == 1


def test_results_appear_as_they_happen(project):
    project.write(test_it="def test_a(): ...\ndef test_b(): print('\\nwaiting'); input()")
    with project.start("-sv", stdin=-1) as process:
        assert "test_a PASSED" in read_until(process, "waiting")
        assert "2 passed" in process.communicate("\n")[0]


def test_exit(project):
    project.write(
        test_it="""
        import pytest
        def test_a(): ...
        def test_b(): pytest.exit("enough", 7)
        def test_c(): ...
        """
    )
    project.assert_same_as_plain(ran=False).expect_exit(7, "enough", passed=1)


def test_the_working_directory_and_import_path(project):
    project.write(
        {
            "sub/helper.py": "",
            "sub/tests/test_it.py": "import helper\ndef test_it(): open('helper.py').close()",
        }
    )
    project.env["PYTHONPATH"] = str(project.path)
    project.assert_same_as_plain(cwd="sub").expect_exit(0, passed=1)


@pytest.mark.usefixtures("only_native", "private_root")
def test_output_keeps_its_place_when_the_agent_gets_no_cpu(whole):
    whole.write(
        test_it="""
        import os, signal, threading, time
        def test_it():
            os.kill(os.getppid(), signal.SIGSTOP)
            threading.Timer(0.3, os.kill, [os.getppid(), signal.SIGCONT]).start()
            time.sleep(0.05)
            print("<printed>", end="")
        """
    )
    whole.run("-s").expect_exit(0, "test_it.py <printed>.")


def test_the_header_names_the_python_that_ran_the_tests(whole):
    whole.write(test_it="import platform\ndef test_it(): print(f'<{platform.python_version()}>')")
    result = whole.run("-s").expect_exit(0, passed=1)
    inside = result.out.partition("<")[2].partition(">")[0]
    assert f"-- Python {inside}," in result.out
    assert (f"with Python {inside}" in result.out) == (inside != platform.python_version())


@pytest.mark.parametrize(
    "hook",
    [
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            item.session.testsfailed += report.skipped
            return report
        """,
        """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop(session):
            result = yield
            session.testsfailed += 1
            return result
        """,
    ],
    ids=["in a test", "after the loop"],
)
def test_a_conftest_can_fail_the_run_through_the_session(project, hook):
    project.write(
        conftest=f"        import pytest{hook}",
        test_it="import pytest\ndef test_it(): pytest.skip('no')",
    )
    project.assert_same_as_plain().expect_exit(1, skipped=1)


def test_a_test_that_is_appended_in_mid_run_is_run(project):
    project.write(
        test_it="""
        import pytest
        def late(): assert 0, "the added test ran"
        def test_adds(request):
            item = pytest.Function.from_parent(request.node.parent, name="late")
            request.session.items.append(item)
        def test_last(): ...
        """
    )
    project.run().expect_exit(
        1, "FAILED test_it.py::late", "the added test ran", passed=2, failed=1
    )
    project.run("--sandbox-workers=2").expect_exit(1, "the added test ran", passed=2, failed=1)
    project.run("--sandbox-scope=function").expect_exit(
        1, "added to session.items", passed=2, error=1
    )


@pytest.mark.parametrize("flags", [[], ["-rP"], ["-p", "reader"]])
def test_a_passing_tests_output_reaches_whatever_reads_it(project, flags):
    project.write(
        reader="""
        seen = []
        def pytest_runtest_logreport(report): seen.append(report.sections)
        def pytest_terminal_summary(terminalreporter): terminalreporter.write_line(str(seen))
        """,
        test_it="""
        import pytest
        @pytest.fixture
        def noisy(request):
            print("before")
            yield
            print("after")
            assert request.node.name != "test_bad_teardown"
        def test_pass(noisy): print("during")
        def test_fail(noisy): assert print("during")
        def test_bad_teardown(noisy): print("during")
        """,
    )
    project.assert_same_as_plain(*flags).expect_exit(1, "during")
