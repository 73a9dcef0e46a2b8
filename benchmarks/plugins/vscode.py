"""Discovers and runs tests as VS Code does, through its own plugin, plain and sandboxed.

    python benchmarks/plugins/vscode.py PYTHON_FILES [PYTEST_FLAGS]

PYTHON_FILES is the directory of that name in VS Code's Python extension.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

FILES = {
    "pytest.ini": "[pytest]\n",
    "tests/test_it.py": """import pytest

@pytest.fixture
def broken(): raise OSError("no")

@pytest.mark.sandbox
@pytest.mark.parametrize("n", [1, 2])
def test_number(n): assert n == 1

@pytest.mark.sandbox
class TestOuter:
    def test_error(self, broken): pass

    class TestInner:
        @pytest.mark.skip
        def test_skipped(self): pass
""",
    "tests/deep/test_other.py": "def test_unmarked(): pass\n",
}


def collect_messages(command, project, python_files, **env):
    """Run `command`, and return the messages that the plugin writes to the editor's pipe."""
    os.mkfifo(pipe := project.parent / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()))
    reader.start()
    env |= {"TEST_RUN_PIPE": str(pipe), "PYTHONPATH": str(python_files)}
    with open(pipe, "w"):
        result = subprocess.run(
            command, cwd=project, env=os.environ | env, capture_output=True, text=True, check=False
        )
    reader.join()
    pipe.unlink()
    assert "ERROR: " not in result.stderr and "INTERNALERROR" not in result.stdout, result
    return [
        json.loads(message)["params"]
        for message in re.findall(r'\{"jsonrpc".*?\}(?=content-|$)', received[0])
    ]


def list_test_ids(node):
    if node["type_"] == "test":
        return [node["runID"]]
    return [leaf for child in node["children"] for leaf in list_test_ids(child)]


def discover_and_run(project, python_files, flags):
    discover = [sys.executable, "-m", "pytest", "-p", "vscode_pytest", "--collect-only", *flags]
    discovered = collect_messages(discover, project, python_files)
    (ids := project.parent / "ids").write_text(
        "\n".join(
            os.path.join(project, test_id) for test_id in list_test_ids(discovered[0]["tests"])
        )
    )
    script = [sys.executable, python_files / "vscode_pytest" / "run_pytest_script.py"]
    run = [*script, f"--rootdir={project}", *flags]
    return discovered, collect_messages(run, project, python_files, RUN_TEST_IDS_PIPE=str(ids))


def main(python_files, *flags):
    flags = list(flags) or ["--sandbox-provider=native"]
    with tempfile.TemporaryDirectory() as temp:
        project, python_files = Path(temp, "project").resolve(), Path(python_files).resolve()
        for name, text in FILES.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        plain = discover_and_run(project, python_files, ["--no-sandbox"])
        assert len(plain[1]) == 5, plain
        for mode, more in {"whole": [], "marked": ["--sandbox-marked-only"]}.items():
            sandboxed = discover_and_run(project, python_files, [*flags, *more])
            assert sandboxed == plain, f"{mode}:\n{sandboxed}\nplain:\n{plain}"
            print(f"{mode}: the same tree and the same {len(plain[1])} results as plain pytest")


if __name__ == "__main__":
    main(*sys.argv[1:])
