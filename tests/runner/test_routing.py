"""Markers, flags and ini keys decide where a test goes, and bad ones are refused."""

import sys

import pytest

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.usefixtures("only_native")]


@pytest.fixture(autouse=True)
def no_other_provider(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent/docker.sock")
    for name in ("E2B_API_KEY", "DAYTONA_API_KEY", "CUBE_TEMPLATE"):
        monkeypatch.delenv(name, raising=False)


def make_marked_test(arguments, body="open('ran', 'w').close()"):
    return f"import os, pytest\n@pytest.mark.sandbox({arguments})\ndef test_it(): {body}"


def test_a_long_test_falls_back_to_native_and_says_why(mixed):
    mixed.write(
        test_it=make_marked_test(
            "auto=True, duration=45", "assert os.environ['PYTEST_SANDBOX'] == 'native'"
        )
    )
    for flags in ([], ["--sandbox-provider=auto"]):
        mixed.run_bare(*flags).expect_exit(
            0, "45 min (over 30)", "e2b not used: ", "E2B_API_KEY", passed=1
        )


@pytest.mark.parametrize("flags", [[], ["--sandbox-provider=auto"]])
@pytest.mark.own_mechanism
def test_with_no_provider_a_test_is_an_error(mixed, flags):
    mixed.env["PYTEST_SANDBOX_NATIVE"] = "off"
    mixed.write(test_it=make_marked_test("auto=True"))
    reasons = [f"  {name}: " for name in ("native", "docker", "e2b", "daytona", "cubesandbox")]
    assert mixed.run_bare(*flags).expect_exit(1, *reasons, error=1).out.count("Fix: ") >= 5
    mixed.run_bare(*flags, "--sandbox-unavailable=skip", "-rs").expect_exit(
        0, "native: ", skipped=1
    )
    assert not (mixed.path / "ran").exists()


def test_a_pin_has_no_fallback_unless_auto(mixed):
    mixed.write(
        test_it=make_marked_test("'docker'"), test_other=make_marked_test("'docker', auto=True")
    )
    mixed.run_bare().expect_exit(1, "ERROR test_it.py", "docker not used", error=1, passed=1)
    mixed.run_bare("--sandbox-provider=native").expect_exit(
        1, "ERROR test_it.py", error=1, passed=1
    )
    mixed.run_bare("--sandbox-provider=native", "--sandbox-own-pins").expect_exit(
        0, passed=1, deselected=1
    )


@pytest.mark.own_mechanism
def test_a_simulation_is_left_to_a_provider_that_can_hold_it(mixed):
    mixed.write(test_it=make_marked_test("simulate='aws'"))
    flags = ["--sandbox-provider=docker", "--sandbox-marked-only"]
    mixed.run_bare(*flags).expect_exit(1, error=1)
    mixed.run_bare(*flags, "--sandbox-own-pins").expect_exit(5, deselected=1)


def test_a_named_provider_that_is_unavailable_fails_every_test(mixed):
    mixed.write(test_it="def test_a(): ...\ndef test_b(): ...")
    mixed.run_bare("--sandbox-provider=e2b").expect_exit(1, "E2B_API_KEY", error=2)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("duration='soon'", ["duration='soon'", "'90s'"]),
        ("duration=-1", ["duration=-1", "from zero"]),
        ("duraton=5", ["'duraton'", "Did you mean 'duration'?"]),
        ("'dokcer'", ["Did you mean 'docker'?"]),
        ("duration=5, timeout=5", ["shorter than duration"]),
        ("'native', 'docker'", ["takes one provider"]),
    ],
)
def test_a_bad_marker_is_a_usage_error(project, arguments, phrases):
    project.write(test_it=make_marked_test(arguments))
    project.run().expect_exit(4, "test_it.py::test_it", *phrases)
    assert not (project.path / "ran").exists()


def test_a_bad_marker_is_refused_in_place_too(mixed):
    mixed.write(test_it=make_marked_test("duration='soon'"))
    mixed.run_bare("--no-sandbox").expect_exit(4, "test_it.py::test_it", "'soon'")
    mixed.run_bare("--sandbox-provider=auto", "--collect-only").expect_exit(4, "'soon'")


@pytest.mark.own_mechanism
def test_a_bad_flag_or_ini_key_is_a_usage_error(mixed):
    mixed.write(test_it=make_marked_test(""))
    mixed.run_bare("--sandbox-provider=dokcer").expect_exit(
        4, "--sandbox-provider='dokcer'", "Did you mean 'docker'?"
    )
    mixed.run_bare("--sandbox-memory=lots").expect_exit(4, "--sandbox-memory='lots'", "512M")
    mixed.run_bare("-o", "sandbox_scope=modul").expect_exit(
        4, "ini key sandbox_scope='modul'", "'module'?"
    )


def test_markers_merge_with_the_nearest_winning(project):
    project.write(
        {"pytest.ini": "[pytest]\nsandbox_env = FROM=ini"},
        test_plain="import os\ndef test_it(): print('<' + os.environ['FROM'] + '>')",
        test_marked="""
        import os, pytest
        def source(name): return pytest.mark.sandbox(env={"FROM": name})
        def show(): print(f"<{os.environ['FROM']}>")
        pytestmark = source("module")

        @pytest.mark.sandbox(timeout=60)
        def test_module(): show()

        @source("base")
        class Base: ...

        @source("class")
        class TestIt(Base):
            def test_class(self): show()

            @source("function")
            @pytest.mark.parametrize("n", [0, pytest.param(1, marks=source("param"))])
            def test_function(self, n): show()
        """,
    )
    expected = ["<module>", "<class>", "<function>", "<param>"]
    for flags, last in ([], "<ini>"), (["--sandbox-env=FROM=flag"], "<flag>"):
        output = project.run("-s", *flags).expect_exit(0).out
        assert [word[word.index("<") :] for word in output.split() if "<" in word] == [
            *expected,
            last,
        ]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML came with 9.0")
def test_native_toml_values(project):
    (project.path / "pytest.ini").unlink()
    project.write(
        {
            "pyproject.toml": """
            [tool.pytest]
            strict = true
            sandbox_duration = 2
            sandbox_cost_sensitive = true
            sandbox_env = {MODE = "toml"}
            sandbox_allow = ["host"]
            """
        },
        test_it="import os\ndef test_it(): assert os.environ['MODE'] == 'toml'",
    )
    project.run().expect_exit(0, passed=1)


def test_the_ini_provider_does_not_widen_the_run(mixed):
    mixed.write(
        {"pytest.ini": "[pytest]\nsandbox_default_provider = native"},
        test_in=make_marked_test("", "assert 'PYTEST_SANDBOX' in os.environ"),
        test_out="import os\ndef test_it(): assert 'PYTEST_SANDBOX' not in os.environ",
    )
    mixed.run_bare().expect_exit(0, "pinned to native", passed=2)


@pytest.mark.own_mechanism
def test_no_sandbox_runs_everything_here(mixed):
    mixed.write(test_it=make_marked_test("'docker'"))
    mixed.run_bare("--no-sandbox", "--sandbox-provider=auto").expect_exit(0, passed=1)
    assert (mixed.path / "ran").exists()


@pytest.mark.parametrize("flags", [[], ["--sandbox-provider=auto"]])
def test_the_plan_runs_nothing(mixed, flags):
    failing = "assert 0"
    mixed.write(
        test_long=make_marked_test("duration=45", failing),
        test_pinned=make_marked_test("'e2b'", failing),
        test_bare=f"def test_it(): {failing}",
    )
    result = mixed.run_bare("--sandbox-plan", *flags)
    result.expect_exit(
        0,
        "45 min (over 30)",
        "    test_long.py::test_it",
        "not run: 1 test",
        "    test_bare.py::test_it",
        "no tests ran",
    )


def test_a_plugin_can_choose(mixed):
    mixed.write(
        conftest="""
        from pytest_sandbox import Choice
        def pytest_sandbox_select(hints, candidates):
            return Choice("native", "house rule") if hints.resources == "high" else None
        """,
        test_it=make_marked_test("resources='high'"),
    )
    assert "not used" not in mixed.run_bare().expect_exit(0, "selected: house rule").out


def test_the_plan_says_what_is_wrong_with_a_path(mixed, only_native):
    mixed.write(test_it="import pytest\n@pytest.mark.sandbox(write='/absent')\ndef test_it(): ...")
    mixed.run_bare("--sandbox-plan").expect_exit(0, "not run: 1 test: `write` names /absent")


@pytest.mark.parametrize("flags", [[], ["--sandbox-provider=auto"]])
def test_a_variable_cannot_claim_to_be_inside(mixed, flags):
    mixed.write(test_it=make_marked_test(""))
    dump = [sys.executable, "-m", "pytest_sandbox", "run", "--", "env"]
    inside = dict(line.partition("=")[::2] for line in mixed.run_command(dump).out.splitlines())
    mixed.env |= {name: value for name, value in inside.items() if "SANDBOX" in name}
    assert mixed.env["PYTEST_SANDBOX"] == "native"
    mixed.run_bare(*flags).expect_exit(0, passed=1)
    assert not (mixed.path / "ran").exists()


def test_inside_a_sandbox_markers_run_in_place_with_no_variable(mixed):
    mixed.write(test_it=make_marked_test("'e2b'"))
    pytest_inside = ["env", "-u", "PYTEST_SANDBOX", *mixed.build_command()[:5]]
    run = [sys.executable, "-m", "pytest_sandbox", "run", "--"]
    mixed.run_command([*run, *pytest_inside]).expect_exit(0, passed=1)


def test_the_ini_key_named_like_the_flag_sends_the_run(mixed):
    mixed.write(
        {"pytest.ini": "[pytest]\nsandbox_provider = 'Native'  # for every test"},
        test_it="def test_it(): open('ran', 'w').close()",
    )
    mixed.run_bare().expect_exit(0, "sandbox: native", passed=1)
    assert not (mixed.path / "ran").exists()
    mixed.run_bare("--sandbox-provider=e2b").expect_exit(1, "E2B_API_KEY", error=1)


@pytest.mark.parametrize("flags", [[], ["--sandbox-provider=auto"]])
@pytest.mark.parametrize(
    "key", ["sandbox-provider", "SANDBOX_PROVIDERS", "sandbx_provider", "sandbox"]
)
def test_a_near_miss_of_a_key_is_a_usage_error(mixed, key, flags):
    mixed.write({"pytest.ini": f"[pytest]\n{key} = native"}, test_it="def test_it(): ...")
    mixed.run_bare(*flags).expect_exit(4, repr(key), "Did you mean 'sandbox_provider'?")


def test_a_conftest_may_declare_a_key_like_ours(project):
    project.write(
        {"pytest.ini": "[pytest]\nsandbox_url = x"},
        conftest="def pytest_addoption(parser): parser.addini('sandbox_url', 'ours')",
        test_it="def test_it(): ...",
    )
    project.run().expect_exit(0, passed=1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\nsandbox_env = DB_URL, TOWN=Zürich  # never AWS_*"),
        ("pytest.ini", "[pytest]\nsandbox_env =\n  'DB_URL' ; never AWS_*\n  TOWN=\"Zürich\""),
        ("pyproject.toml", "[tool.pytest.ini_options.sandbox_env]\nDB_URL = 'x'\nTOWN = 'Zürich'"),
    ],
)
def test_settings_are_read_as_meant_even_in_an_ascii_locale(whole, name, text):
    (whole.path / "pytest.ini").unlink()
    whole.env |= {"DB_URL": "x", "AWS_KEY": "secret"}
    whole.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    whole.write(
        {name: text},
        test_it="""
        from os import environb as env
        def test_it():
            assert env[b"DB_URL"] == b"x" and env[b"TOWN"].decode() == "Zürich"
            assert b"AWS_KEY" not in env
        """,
    )
    whole.run("--sandbox-hide=env:AWS_*").expect_exit(0, passed=1)


@pytest.mark.parametrize("flags", [[], ["--sandbox-provider=auto"]])
def test_a_skipped_test_needs_no_provider(mixed, flags):
    mixed.write(
        test_it=make_marked_test("'e2b'").replace("@", "@pytest.mark.skip(reason='later')\n@")
    )
    mixed.run_bare("-rs", *flags).expect_exit(0, "test_it.py:2: later", skipped=1)


def test_a_provider_is_closed_when_only_the_fixture_used_it(mixed):
    mixed.write(
        conftest="""
        from pytest_sandbox.providers.native import PROVIDER
        PROVIDER.close = lambda: print("CLO" + "SED")
        """,
        test_it="def test_it(sandbox): sandbox.run('true', check=True)",
    )
    mixed.run_bare().expect_exit(0, "CLOSED", passed=1)


def test_markers_run_in_place_under_the_fixture(mixed):
    mixed.write(
        inner=make_marked_test("'e2b'"),
        test_it="""
        def test_it(sandbox):
            sandbox.run([sandbox.python, "-m", "pytest", "-p", "sandbox", "inner.py"], check=True)
        """,
    )
    mixed.run_bare().expect_exit(0, passed=1)


@pytest.mark.own_mechanism
def test_a_pytest_that_lacks_a_private_part_gives_one_message(mixed):
    mixed.write(
        future="import pytest\ndel pytest.Config._get_unknown_ini_keys",
        test_it="def test_it(): ...",
    )
    result = mixed.run_bare("-p", "future", "--sandbox-provider=native")
    result.expect_exit(
        4, f"does not work with pytest {pytest.__version__}", "_get_unknown_ini_keys"
    )
    assert "Traceback" not in result.text
