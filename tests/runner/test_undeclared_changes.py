"""Whatever options a project defines and its tests do, no existing host file changes undeclared."""

import json
import random
import re

import pytest

pytestmark = pytest.mark.sandbox(provider="host")

PREFIXES = ["data", "output", "out", "results", "report", "export", "log", "save", "work", "cache"]
SUFFIXES = ["", "-dir", "-file", "-path", "-to", "-json", "-csv", "-directory", "-html"]
HELP_TEXTS = [
    "",
    "write the results to this file",
    "directory where generated data is stored",
    "path of the dataset to load",
    "output directory, which is emptied first",
]
#: Each resembles a snapshot update flag, or is the flag of a plugin that is not loaded.
SWITCHES = ["--regen-db", "--no-update-golden", "--force-regen", "--clean-alluredir", "--profile"]
PLUGIN_FLAGS = ["--alluredir", "--html", "--csv", "--report-log", "--output"]
#: Where plugins keep snapshots and state. No option names these.
DEFAULT_PATHS = ["golden", "__snapshots__", "test_actions", "cassettes", "prof", ".benchmarks"]
ACTIONS = [
    "overwrite",
    "append",
    "truncate",
    "delete",
    "rename",
    "chmod",
    "touch",
    "retype",
    "link",
]
ORIGINAL = "x,-5\n"
TEST_MODULE = """
    import contextlib, json, os, pathlib, shutil

    def apply_action(action, path):
        if action == "overwrite": path.write_text("new")
        if action == "append":
            with open(path, "a") as file: file.write("new")
        if action == "truncate": os.truncate(path, 0)
        if action == "chmod": path.chmod(0o700)
        if action == "touch": os.utime(path, (1, 1))
        if action == "rename": path.rename(path.with_name(path.name + "-moved"))
        if action in ("delete", "retype", "link"):
            shutil.rmtree(path) if (was_directory := path.is_dir()) else path.unlink()
        if action == "retype": path.write_text("new") if was_directory else path.mkdir()
        if action == "link": path.symlink_to("elsewhere")

    def test_actions(request):
        config, views = request.config, {}
        for name, steps in json.loads(pathlib.Path("steps.json").read_text()).items():
            value = name
            if name.startswith("--"): value = config.getoption(name)
            if name.startswith("key_"): value = config.getini(name)
            if os.path.exists(root := pathlib.Path(value)):
                with contextlib.suppress(PermissionError):
                    files = [root] if root.is_file() else [root / "a.csv", root / "sub/b.csv"]
                    os.listdir(root) if root.is_dir() else None
                    views[name] = [file.is_file() and file.read_text() for file in files]
            for action, child in steps:
                with contextlib.suppress(OSError):
                    apply_action(action, root / child)
        print("\\nVIEWS", json.dumps(views))
"""


def read_state(paths):
    """Return each path's mode, and each file's content and mtime."""
    return {
        path: (path.lstat().st_mode, path.is_file() and (path.read_text(), path.stat().st_mtime_ns))
        for path in paths
        if path.exists()
    }


@pytest.mark.parametrize("module", ["conftest", "options_plugin"])
def test_random_options_and_actions_change_no_existing_file(project, module):
    rng = random.Random(f"{project.mode} {module}")
    flags = rng.sample([f"--my-{a}{b}" for a in PREFIXES for b in SUFFIXES], 50) + PLUGIN_FLAGS
    keys = [f"key_{flag[5:]}".replace("-", "_") for flag in flags[:15]]
    files, steps, arguments, ini_lines, definitions = {}, {}, [], [], []
    for index, name in enumerate([*flags, *keys, *DEFAULT_PATHS]):
        is_file = name not in DEFAULT_PATHS and rng.random() < 0.4
        path = rng.choice(["inside", "../outside"]) + f"/{index}" + ".json" * is_file
        path = name if name in DEFAULT_PATHS else path
        children = [""] if is_file else ["a.csv", "sub/b.csv"]
        files |= {f"{path}/{child}".rstrip("/"): ORIGINAL for child in children}
        targets = children if is_file else [*children, "", "sub", "created.csv"]
        steps[name] = [(rng.choice(ACTIONS), rng.choice(targets)) for _ in range(rng.randint(1, 4))]
        value = rng.choice([path, project.path / path])
        if name in flags:
            definitions.append(f"parser.addoption({name!r}, help={rng.choice(HELP_TEXTS)!r})")
            arguments += rng.choice([[f"{name}={value}"], [name, str(value)]])
        elif name in keys:
            definitions.append(f"parser.addini({name!r}, {rng.choice(HELP_TEXTS)!r})")
            ini_lines.append(f"{name} = {value}")
    definitions += (f"parser.addoption({name!r}, action='store_true')" for name in SWITCHES)
    project.write(
        files
        | {"steps.json": json.dumps(steps), "pytest.ini": "\n".join(["[pytest]", *ini_lines])},
        test_actions=TEST_MODULE,
        **{module: "\n    ".join(["def pytest_addoption(parser):", *definitions])},
    )
    paths = {project.path / name for name in files}
    paths |= {parent for path in paths for parent in path.parents[:2]}
    expected = read_state(paths)

    project.plugins += [module] * (module != "conftest")
    result = project.run("-s", "-cpytest.ini", "test_actions.py", *SWITCHES, *arguments)

    assert read_state(paths) == expected, result.text
    views = json.loads(re.search("VIEWS (.*)", result.out)[1])
    assert {name: view for name, view in views.items() if set(view) != {ORIGINAL}} == {}
    assert "overwriting it needs `write`" in result.out, "no write-back was attempted"
