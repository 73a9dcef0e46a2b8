"""A variable from tox's `setenv` passes only if the project's config spells out its value."""

from pytest_sandbox.workspace.tox import find_setenv_variables

TOX_INI = """
[testenv]
setenv =
    PLAIN = on  # a comment
    py311,!lint: CONDITIONAL=1
    DATA = {toxinidir}{/}data-{envname}
    DEFAULTED = {env:DEFAULTED:{tox_root}/default}
    FORWARDED = {env:TOKEN}
    CHANGED = {env:CHANGED:default}
    file|.env
[testenv:unused]
set_env = TOKEN = guess
"""
PYPROJECT = """
[tool.tox.env_run_base]
set_env = { FROM_TOML = "{env_tmp_dir}", REPLACED = { replace = "env", name = "X", default = "d" } }
"""


def test_only_declared_values_pass(tmp_path):
    (tmp_path / "tox.ini").write_text(TOX_INI, newline="\r\n")
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "setup.cfg").write_text("not an ini file")
    expected = {
        "PLAIN": "on",
        "CONDITIONAL": "1",
        "DATA": f"{tmp_path}/data-py311",
        "DEFAULTED": f"{tmp_path}/default",
        "FROM_TOML": "/envs/py311/tmp",
        "REPLACED": "d",
    }
    secrets = dict.fromkeys(("TOKEN", "FORWARDED", "CHANGED"), "secret")
    environ = expected | secrets | {"TOX_ENV_NAME": "py311", "TOX_ENV_DIR": "/envs/py311"}
    assert find_setenv_variables(str(tmp_path), environ) == expected
