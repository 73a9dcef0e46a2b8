"""Selects the host environment variables that a sandbox receives.

The early start imports this module before it starts the fork server, so it imports lazily.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from pytest_sandbox.routing.policy import Policy

_LOCALE = """LANG LANGUAGE LC_ADDRESS LC_ALL LC_COLLATE LC_CTYPE LC_IDENTIFICATION LC_MEASUREMENT
    LC_MESSAGES LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME TZ"""
_TERMINAL = "CLICOLOR CLICOLOR_FORCE COLORTERM COLUMNS FORCE_COLOR LINES NO_COLOR PY_COLORS TERM"
_PYTHON = """PYTHONASYNCIODEBUG PYTHONBREAKPOINT PYTHONCOERCECLOCALE PYTHONDEVMODE
    PYTHONDONTWRITEBYTECODE PYTHONFAULTHANDLER PYTHONHASHSEED PYTHONINTMAXSTRDIGITS
    PYTHONIOENCODING PYTHONMALLOC PYTHONNODEBUGRANGES PYTHONNOUSERSITE PYTHONOPTIMIZE PYTHONPATH
    PYTHONSAFEPATH PYTHONTRACEMALLOC PYTHONUNBUFFERED PYTHONUTF8 PYTHONWARNDEFAULTENCODING
    PYTHONWARNINGS PYTHON_COLORS PYTHON_CPU_COUNT PYTHON_GIL PYTHON_JIT"""
# pytest shortens its diffs unless CI or BUILD_NUMBER is set.
_PYTEST = """BUILD_NUMBER CI PYTEST_ADDOPTS PYTEST_DISABLE_PLUGIN_AUTOLOAD PYTEST_PLUGINS
    PYTEST_SANDBOX_OBSERVE
    PYTEST_THEME PYTEST_THEME_MODE PYTEST_TIMEOUT PYTEST_XDIST_TESTRUNUID PYTEST_XDIST_WORKER
    PYTEST_XDIST_WORKER_COUNT PY_IGNORE_IMPORTMISMATCH"""
_COVERAGE = "COVERAGE_CORE COVERAGE_PROCESS_START COVERAGE_RCFILE"
# User names that /etc/passwd and git's history already expose, and the names of programs.
_USER = """EDITOR GIT_AUTHOR_EMAIL GIT_AUTHOR_NAME GIT_COMMITTER_EMAIL GIT_COMMITTER_NAME LESS
    LOGNAME PAGER SHELL TERM_PROGRAM USER VISUAL"""
# Flags that reveal no more than `CI` does. Suites use them to skip tests or extend timeouts.
_CI_FLAGS = """APPVEYOR BUILDKITE CIRCLECI CIRRUS_CI CONTINUOUS_INTEGRATION GITHUB_ACTIONS GITLAB_CI
    TF_BUILD TRAVIS"""
# The current branch, commit and CI run. A repository's history and its CI pages show the same.
_CI_RUN = """BITBUCKET_BRANCH BITBUCKET_BUILD_NUMBER BITBUCKET_COMMIT BRANCH_NAME BUILDKITE_BRANCH
    BUILDKITE_BUILD_ID BUILDKITE_BUILD_NUMBER BUILDKITE_COMMIT BUILD_BUILDID BUILD_ID
    BUILD_SOURCEBRANCH BUILD_SOURCEVERSION CIRCLE_BRANCH CIRCLE_BUILD_NUM CIRCLE_SHA1 CIRCLE_TAG
    CI_COMMIT_BRANCH CI_COMMIT_REF_NAME CI_COMMIT_SHA CI_COMMIT_SHORT_SHA CI_COMMIT_TAG
    CI_DEFAULT_BRANCH CI_JOB_ID CI_JOB_NAME CI_PIPELINE_ID CI_PIPELINE_SOURCE GITHUB_BASE_REF
    GITHUB_EVENT_NAME GITHUB_HEAD_REF GITHUB_JOB GITHUB_REF GITHUB_REF_NAME GITHUB_REF_TYPE
    GITHUB_REPOSITORY GITHUB_RUN_ATTEMPT GITHUB_RUN_ID GITHUB_RUN_NUMBER GITHUB_SHA GITHUB_WORKFLOW
    GIT_BRANCH GIT_COMMIT RUNNER_ARCH RUNNER_OS TRAVIS_BRANCH TRAVIS_BUILD_ID TRAVIS_COMMIT"""
# These describe the desktop session. Its sockets and its X authority file stay outside.
_DESKTOP = """DESKTOP_SESSION DISPLAY WAYLAND_DISPLAY XDG_CONFIG_DIRS XDG_CURRENT_DESKTOP
    XDG_DATA_DIRS XDG_MENU_PREFIX XDG_SEAT XDG_SESSION_CLASS XDG_SESSION_DESKTOP XDG_SESSION_ID
    XDG_SESSION_TYPE XDG_VTNR"""
# These choose a module, a profile or a number of threads, and so which tests run and how.
_TOOLS = """DJANGO_CONFIGURATION DJANGO_SETTINGS_MODULE HYPOTHESIS_PROFILE MKL_NUM_THREADS
    MPLBACKEND OMP_NUM_THREADS OPENBLAS_NUM_THREADS QT_QPA_PLATFORM SOURCE_DATE_EPOCH
    TOX_ENV_NAME"""

#: Variables that identify the user and the host, which a simulated profile replaces.
_CONTEXT = " ".join((_USER, _CI_FLAGS, _CI_RUN, _DESKTOP))
ALLOWED = frozenset(
    " ".join((_LOCALE, _TERMINAL, _PYTHON, _PYTEST, _COVERAGE, _TOOLS, _CONTEXT)).split()
)
#: Machine-specific variables, which each provider sets itself. `env` globs never match them.
MACHINE_VARIABLES = frozenset({"HOME", "PATH", "PWD", "TEMP", "TMP", "TMPDIR", "VIRTUAL_ENV"})


def build_sandbox_environment(
    policy: Policy, provider: str, host: Mapping[str, str], keys: Collection[str] = ()
) -> dict[str, str]:
    """Return a sandbox's variables. No glob matches `keys`, or a built-in provider's API key."""
    from fnmatch import fnmatchcase

    from pytest_sandbox.routing.traits import BUILT_IN

    environ = {name: value for name, value in host.items() if name in ALLOWED}
    if policy.simulate:  # the profile determines the user and the CI flags
        unset = ("CI", "BUILD_NUMBER", *_CONTEXT.split(), *policy.overrides.unset)
        environ = {name: value for name, value in environ.items() if name not in unset}
    built_in_keys = (key for traits in BUILT_IN.values() for key in traits.keys)
    matchable = host.keys() - {*keys, *built_in_keys, *MACHINE_VARIABLES}
    for pattern, value in policy.env:
        if value is not None:
            environ[pattern] = value
        elif pattern in host:
            environ[pattern] = host[pattern]
        else:
            environ.update((name, host[name]) for name in matchable if fnmatchcase(name, pattern))
    return environ | {"PYTEST_SANDBOX": provider}
