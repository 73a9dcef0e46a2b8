"""Variables that are read from a copy, by another process or by C code."""

import re

import pytest

from pytest_sandbox.protocol.to_host import EnvironmentExposure
from pytest_sandbox.runner.denials.inference import ReadInference
from tests.runner.project import get_suggestion

pytestmark = pytest.mark.sandbox(provider="host")

IMPORTS = """
import ctypes, fnmatch, multiprocessing, os, pty, subprocess, sys, pytest
from unittest import mock
import library
from app import config, service
def run(*argv, **options): subprocess.run(argv, check=True, **options)
def shell(script, **options): subprocess.run(script, shell=True, check=True, **options)
"""
#: Each name that begins with YES is read by the run, and none that begins with NO is.
FILES = {
    "site-packages/lib/library.py": """
        import os
        def load_prefixed(prefix): return [k for k in os.environ if k.startswith(prefix)]
        def connect(label): return dict(os.environ)
        """,
    "app/__init__.py": "",
    "app/config.py": """
        import os
        ENV = dict(os.environ)
        SCRUBBED = ("NO_SCRUBBED",)
        def load(): return {"NO_DEFAULT": "", **os.environ}
        def select(prefix="YES_PREFIX_"): return [k for k in os.environ if k.startswith(prefix)]
        def scrub():
            return {k: v for k, v in os.environ.items()
                    if k not in SCRUBBED and not k.startswith("NO_FILTERED_")}
        def publish(): return os.environ["NO_UNCALLED"]
        """,
    "app/service.py": """
        import os
        MODE = "YES_OTHER_MODULE"
        def get_mode(settings): return settings.get(MODE)
        def compute(_): return os.getenv("YES_POOL")
        """,
    "tool/__main__.py": "from . import cli\ncli.main()",
    "tool/cli.py": """
        import os
        def get_env(name): return os.getenv(name)
        def main():
            os.getenv("YES_MODULE"), get_env("YES_ACCESSOR")
            for name in ("YES_ITERATED",): os.getenv(name)
        def upload(): os.getenv("NO_UNREACHABLE")
        """,
    "scripts/check.sh": """
        # Needs $NO_COMMENT
        NO_ASSIGNED=1
        : "$NO_ASSIGNED ${YES_SCRIPT:-x}"
        echo 'set $NO_QUOTED' "or \\$NO_ESCAPED, it's $YES_APOSTROPHE, isn't it" env NO_PROSE
        cat <<'END'
        $NO_HEREDOC
        END
        trap ': $YES_TRAP' EXIT
        . "$(dirname "$0")/common.sh"
        """,
    "scripts/common.sh": ": $YES_SOURCED",
    "scripts/removed.sh": ": $NO_REMOVED",
    "scripts/release.sh": "echo $NO_DATA",
    "test_importer.py": "from app.config import ENV\ndef test_global(): ENV.get('YES_GLOBAL')",
    "test_children.py": IMPORTS
    + """
def test_shell(): shell(': "$YES_SHELL"')
def test_system(): os.system("printenv YES_SYSTEM")
def test_inline(): run(sys.executable, "-Sc", "import os; os.getenv('YES_INLINE')")
def test_module(): run(sys.executable, "-S", "-m", "tool")
def test_script(): run("sh", "-e", "check.sh", cwd="scripts", env={**os.environ, "A": "1"})
def test_generated(tmp_path):
    (tmp_path / "a.sh").write_text(": $YES_GENERATED")
    run("sh", tmp_path / "a.sh")
def test_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool: pool.map(service.compute, [1])
def test_spawn(): os.waitpid(os.posix_spawnp("sh", ["sh", "-c", ": $YES_SPAWN"], os.environ), 0)
def test_terminal(): pty.spawn(["sh", "-c", ": $YES_TERMINAL"])
def test_launcher(): run("nice", "bash", "-eo", "pipefail", "-c", ": $YES_LAUNCHED")
def test_c(): ctypes.CDLL(None).getenv(b"YES_C")
def test_data(): run("cat", "scripts/release.sh")
def test_literal(): run("echo", "$NO_LITERAL")
def test_clean(): shell(": $NO_CLEAN", env={})
def test_passed(): shell(": $NO_PASSED", env=os.environ | {"NO_PASSED": "1"})
def test_removed(monkeypatch):
    monkeypatch.delenv("NO_REMOVED", raising=False)
    run("sh", "scripts/removed.sh")
""",
    "test_snapshots.py": IMPORTS
    + """
@pytest.fixture(autouse=True)
def restore_environment():
    saved = os.environ.copy()
    yield
    os.environ.clear()
    os.environ.update(saved)
@pytest.fixture(autouse=True)
def check_environment():
    before = dict(os.environ)
    yield
    print(dict(os.environ) == before)
def build_environment(): return os.environ.copy()
def test_text(): assert "NO_TEXT" in str(["NO_TEXT"])
def test_output():
    run("true", env=build_environment())
    assert "NO_OUTPUT" not in str(None)
def test_pairs():
    with mock.patch.dict(os.environ, [("NO_PAIR", "1")]): pass
""",
    "test_copies.py": IMPORTS
    + """
@pytest.fixture
def environment(): return os.environ.copy()
def test_fixture(environment): environment.get("YES_FIXTURE")
def test_prefix(): config.select()
def test_other_module(): service.get_mode(config.load())
def test_library(): library.load_prefixed("YES_LIBRARY"), library.connect("NO")
def test_glob(): fnmatch.filter(os.environ, "YES_GLOB_*")
def test_scrub(): config.scrub()
def test_set(monkeypatch):
    monkeypatch.setenv("NO_SET", "1")
    assert config.load()["NO_SET"]
@mock.patch.dict(os.environ, NO_PATCHED="1")
def test_patched(): assert config.load()["NO_PATCHED"]
def test_removal_loop(monkeypatch):
    for name in list(os.environ):
        if name.startswith("NO_LOOP_"): monkeypatch.delenv(name)
""",
}


def test_each_read_is_reported_and_nothing_else(whole):
    names = set(re.findall(r"\b(?:YES|NO)_[A-Z_]+", "".join(FILES.values())))
    names = {re.sub(r"(_|_LIBRARY)$", r"\1_A", name) for name in names}
    whole.env |= dict.fromkeys(names, "x")
    whole.write(FILES)
    result = whole.run("-o", "pythonpath=site-packages/lib").expect_exit(
        1, "run failed by sandbox denials"
    )
    suggested = set(get_suggestion(result, "To allow").split()[2:])
    assert suggested == {name for name in names if name.startswith("YES")}


def infer_reads(root, source, withheld, argv=()):
    """Return what `argv` reads, or else the copy that line 2 of the module `source` makes."""
    (root / "program").write_text(source)
    frames = [] if argv else [(str(root / "program"), 2)]
    exposure = EnvironmentExposure("command" if argv else "copy", frames, [], argv, str(root), None)
    inference = ReadInference(str(root), withheld, None)
    return {lookup.subject for lookup in inference.infer_lookups(exposure)}


WITHHELD = ("APP_MODE", "APP_TOKEN", "APPLE", "GIT_SSH", "https_proxy")
BOTH = "APP_MODE APP_TOKEN"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("env | grep -q ^APP_MODE=", "APP_MODE"),
        ("if printenv | sort | grep '^APP_'; then echo GIT_SSH; fi", BOTH),
        ('count=$(env | grep -c "_TOKEN=") && echo GIT_SSH', "APP_TOKEN"),
        ("set | grep -Ei 'PROXY|git'", "GIT_SSH https_proxy"),
        ('grep APP <<< "$(export -p)"', BOTH),
        ("for name in ${!APP_@}; do :; done", BOTH),
        ("unset $(env | grep ^GIT_ | cut -d= -f1); env | grep -v APP_TOKEN", ""),
        ("env | sort\nenv APP_MODE=1 true | grep GIT_SSH\nset -e || echo APPLE", ""),
        ("const {\n  APP_MODE = 'APPLE',\n  APP_TOKEN: token } = process.env", BOTH),
        ("const { env: { APP_MODE } } = process; 'APP_TOKEN' in process.env", BOTH),
        ("const e = process.env; e.APP_MODE; e['APPLE'] = 1; process.env?.APP_TOKEN", BOTH),
        ("const { APP_MODE } = options; spawn({ env: { ...process.env, APPLE: 1 } })", ""),
        ("require('./settings')", "GIT_SSH"),
    ],
)
def test_scripts_that_select_from_the_whole_environment(tmp_path, source, expected):
    (tmp_path / "settings.js").write_text("const { GIT_SSH } = process.env")
    assert infer_reads(tmp_path, source, WITHHELD, ["./program"]) == {*expected.split()}


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("return [k for k in os.environ if k.endswith(('_TOKEN', '_MODE'))]", BOTH),
        ("return [v for k, v in os.environ.items() if 'TOKEN' in k]", "APP_TOKEN"),
        ("return [k for k in os.environ if k.upper().endswith('_PROXY')]", "https_proxy"),
        ("return [k for k in os.environ if re.search(r'_(MODE|TOKEN)$', k)]", BOTH),
        ("return [k for k in os.environ if k.lower() == 'apple']", "APPLE"),
        ("return {k.lower(): v for k, v in os.environ.items()}.get('app_mode')", "APP_MODE"),
        ("return [name for name in ('APP_MODE',) if name not in dict(os.environ)]", "APP_MODE"),
        ("for k in os.environ:\n        if not k.endswith('_MODE'): continue", "APP_MODE"),
        ("for k in os.environ:\n        if k.endswith('_MODE'): continue", ""),
        ("return [k for k, v in os.environ.items() if v.lower().endswith('_token')]", ""),
        ("return {k: v.lower() for k, v in os.environ.items()}.get('app_mode')", ""),
        ("return [k for k in os.environ if not k.endswith('_TOKEN')]", ""),
        ("return [k for k in os.environ if not k.startswith('GIT_') or k in {'GIT_SSH'}]", ""),
        ("return [k for k in os.environ if not (k.startswith('GIT_') and k != 'GIT_SSH')]", ""),
    ],
)
def test_filters_over_the_names_of_variables(tmp_path, statement, expected):
    source = f"def load():\n    {statement}"
    assert infer_reads(tmp_path, source, WITHHELD) == {*expected.split()}


def test_makefile_goals_and_compiled_programs(tmp_path):
    makefile = ".PHONY: test\ntest: build\n\t@./tool $(A_1)\nbuild:\n\t: $$A_2\nship:\n\t: $(A_3)\n"
    (tmp_path / "Makefile").write_text(makefile)
    (tmp_path / "tool").write_bytes(b"\x7fELF\0getenv\0A_4\0not A_5\0")
    inference = ReadInference(str(tmp_path), [f"A_{index}" for index in range(1, 6)], None)
    exposure = EnvironmentExposure("command", [], [], ["make", "-j2"], str(tmp_path), None)
    assert {lookup.subject for lookup in inference.infer_lookups(exposure)} == {"A_1", "A_2", "A_4"}
