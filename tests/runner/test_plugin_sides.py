"""Each plugin is active on either the host or the sandbox, so that its effects occur once."""

from pathlib import Path

import pytest

from tests.prerequisites import require_package

pytestmark = [pytest.mark.sandbox(provider="host"), pytest.mark.usefixtures("only_native")]

TWO = "def test_good(): ...\ndef test_bad(): assert 0"
WHERE = "import os\nWHERE = os.environ.get('PYTEST_SANDBOX') and 'inside' or 'outside'\n"
REPORTER = f"""{WHERE}
def pytest_runtest_logreport(report):
    if report.when == "call": print(f"<{{report.outcome}} {{WHERE}}>")
"""
COUNTER = f"""{WHERE}
called = []
def pytest_runtest_call(item): called.append(item.nodeid)
def pytest_runtest_logreport(report):
    if report.when == "call": print(f"<heard of {{report.nodeid}}>")
def pytest_sessionfinish(): print(f"<{{len(called)}} calls {{WHERE}}>")
"""


def extract_tags(result):
    return [part.partition(">")[0] for part in result.out.split("<")[1:]]


def test_a_reporter_acts_on_the_host(project):
    project.write(test_it=TWO, reporter=REPORTER)
    result = project.run("-p", "reporter", "-v").expect_exit(1, "plugins on the host: reporter")
    assert extract_tags(result) == ["passed outside", "failed outside"]


def test_any_other_plugin_acts_where_the_tests_run(whole):
    whole.write(test_it=TWO, counter=COUNTER)
    result = whole.run("-p", "counter", "-v").expect_exit(1, "plugins in the sandbox: counter")
    assert extract_tags(result)[2:] == ["2 calls inside"]


def test_what_both_sides_print_about_a_report_is_shown_once(project):
    project.write(test_it=TWO, counter=COUNTER)
    result = project.run("-p", "counter", "--sandbox-workers=2")
    assert sum("heard" in tag for tag in extract_tags(result)) == 2


@pytest.mark.parametrize("hooks", ["", REPORTER, COUNTER], ids=["idle", "host", "sandbox"])
def test_so_is_what_a_plugin_prints_as_it_is_configured(project, hooks):
    project.write(test_it=TWO, plugin=f"{hooks}\ndef pytest_configure(): print('<configured>')")
    assert extract_tags(project.run("-p", "plugin")).count("configured") == 1


def test_so_is_what_a_conftest_prints(project):
    project.write(test_it=TWO, conftest=REPORTER)
    assert len(extract_tags(project.run())) == 2


def test_the_ini_overrides_the_rule(whole):
    whole.write(test_it=TWO, reporter=REPORTER)
    whole.plugins.append("reporter")
    result = whole.run("-o", "sandbox_worker_plugins=Pytest-Reporter, not-installed-here")
    assert extract_tags(result) == ["passed inside", "failed inside"]
    whole.run("-o", "sandbox_host_plugins=reportr").expect_exit(4, "Did you mean 'reporter'")


def test_the_manuals_settings_are_accepted(whole):
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    whole.write({"pytest.ini": page.split("```ini")[1].split("```")[0]}, test_it=TWO)
    whole.write(slack_notifier=COUNTER, pytest_memory_report=REPORTER)
    result = whole.run("-p", "slack_notifier", "-p", "pytest_memory_report")
    assert {"0 calls outside", "passed inside"} <= set(extract_tags(result))


def test_a_summary_that_a_crash_has_cut_short_is_named(whole):
    whole.write(
        test_it="import os\ndef test_exit(): os._exit(1)\ndef test_next(): ...",
        counter=COUNTER.replace("sessionfinish", "terminal_summary"),
    )
    whole.run("-p", "counter").expect_exit(1, "the summary of counter holds only part of the run")


def test_a_plugin_in_the_sandbox_gives_its_own_status(whole):
    whole.write(
        test_it=TWO,
        letters="""
        called = set()
        def pytest_runtest_call(item): called.add(item.nodeid)
        def pytest_report_teststatus(report):
            if report.when == "call" and report.nodeid in called: return "seen", "S", "SEEN"
        """,
    )
    whole.assert_same_as_plain("-p", "letters").expect_exit(1, "2 seen")


def test_a_plugin_that_a_withheld_variable_switches_on(whole):
    switch = """
        import os
        class Plugin:
            def %s(self): print("<on>")
        def pytest_configure(config):
            if "SWITCH" in os.environ: config.pluginmanager.register(Plugin())
    """
    whole.env["SWITCH"] = "1"
    whole.write(
        test_it=TWO, tells=switch % "pytest_runtest_logstart", runs=switch % "pytest_runtest_call"
    )
    assert extract_tags(whole.run("-p", "tells")) == ["on", "on"]
    whole.run("-p", "runs").expect_exit(4, "switched itself on only on the host")
    whole.run("-p", "runs", "--sandbox-env=SWITCH", "-s").expect_exit(1, "<on>")


def test_a_conftests_hook_for_a_plugin_is_called_or_missed_aloud(whole):
    whole.plugins += ["pytest_jsonreport", "metadata"]
    whole.write(
        test_it=TWO,
        conftest="def pytest_json_modifyreport(json_report): json_report['team'] = 'ours'",
    )
    whole.run("--json-report").expect_exit(1)
    assert '"team": "ours"' in (whole.path / ".report.json").read_text()
    whole.run("--json-report", "--sandbox-workers=2").expect_exit(1, "modifyreport was not called")


def test_the_html_title_and_metadata_reach_a_report_that_the_host_writes(whole):
    require_package("pytest_html")
    whole.plugins += ["html", "html_fixtures", "metadata"]
    whole.write(
        test_it=TWO,
        conftest="""
        from pytest_metadata.plugin import metadata_key
        def pytest_configure(config): config.stash[metadata_key]["Build"] = "seventeen"
        def pytest_html_report_title(report): report.title = "Nightly"
        """,
    )
    whole.run("--html=report.html", "--sandbox-workers=2").expect_exit(1)
    page = (whole.path / "report.html").read_text()
    assert all(text in page for text in ("Nightly", "seventeen", "test_good", "test_bad"))
