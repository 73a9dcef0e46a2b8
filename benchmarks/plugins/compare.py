"""Runs each plugin's case in cases.toml with and without a sandbox, and compares the results.

python benchmarks/plugins/compare.py [NAME...] [--write] [-- PYTEST_FLAGS]

Each plugin gets its own uv environment. The exit status, the output, and the names and contents of
all resulting files are compared. Times, addresses and ids are masked.
"""

import argparse
import difflib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
PAGE = REPOSITORY / "docs" / "compatibility.md"
TABLE = re.compile(r"(?s)(?<=<!-- nox -s plugins -- --write -->\n).*?(?=<!-- end -->)")
MARK_EVERYTHING = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker("sandbox")
"""
PLUGIN_OUTPUT = [
    r"(?ms)^=+ sandbox summary =+\n(?:[^=!\n].*?\n)*?"
    r"(?=^[=!\n]|^\d+ (?!tests? ran)\w+|^no tests|\Z)",
    r"(?m)^=+ sandbox denials =+\nBlocked, with no effect on results: .*\n",
    r"(?m)^=+ sandbox side effects =+\n\d+ side effects? .*\n(?:  .*\n)+",
    r"(?m)^sandbox: .*\n",
    r"(?m)^platform .*\n",
]
VARYING = [
    r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}",
    r"0x[0-9a-f]+",
    r"\d\d:\d\d:\d\d([.,]\d+)?",
    r"\d+\.\d+(e-?\d+)?|\d+e-\d+|\d{10,}",
]
CACHES = {".git", "__pycache__", ".pytest_cache", ".hypothesis", ".mypy_cache", ".ruff_cache"}


def mask_volatile_text(text, case):
    for pattern in [*PLUGIN_OUTPUT, *case.get("varies", ())]:
        text = re.sub(pattern, "", text)
    for pattern in VARYING:
        text = re.sub(pattern, "#", text)
    return re.sub(r"(?m)^=+ (.*) =+$", r"= \1 =", text)


def ensure_venv(name, case, directory):
    venv = directory / name
    if not (venv / "ready").exists():
        uv = [shutil.which("uv") or sys.exit("this needs uv"), "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, venv], check=True)
        packages = ["-e", f"{REPOSITORY}[docker]", name, *case.get("with", ())]
        subprocess.run([*uv, "pip", "install", "--python", venv, *packages], check=True)
        (venv / "ready").touch()
    return venv


def write_files(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)


def run_case(case, venv, root, flags):
    """Return the masked output and files of the case's runs as lines, and the raw output."""
    shutil.rmtree(root, ignore_errors=True)
    project = root / "project"
    write_files(
        project, {"pytest.ini": "[pytest]\n", "mark_all.py": MARK_EVERYTHING} | case["files"]
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "start"]):
        subprocess.run([*git, *command], cwd=project, check=True)
    env = {name: value for name, value in os.environ.items() if name != "CI"} | case.get("env", {})
    env |= {"COLUMNS": "120", "PATH": f"{venv / 'bin'}{os.pathsep}{env['PATH']}"}
    lines, printed = [], ""
    for step in case["runs"]:
        if isinstance(step, dict):
            write_files(project, step)
            continue
        command = [venv / "bin" / "python", "-m", "pytest", *flags, *shlex.split(step)]
        result = subprocess.run(
            command, cwd=project, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, timeout=600, check=False,
        )  # fmt: skip
        printed += result.stdout
        lines += [f"$ pytest {step}", *mask_volatile_text(result.stdout, case).splitlines()]
        lines.append(f"exit status {result.returncode}")
    files = (path for path in root.rglob("*") if path.is_file() and CACHES.isdisjoint(path.parts))
    described = []
    for path in files:
        is_opaque = any(map(path.match, case.get("opaque", ())))
        content = str(bool(path.stat().st_size)) if is_opaque else path.read_text(errors="replace")
        described.append(mask_volatile_text(f"--- {path.relative_to(root)}\n{content}", case))
    return "\n".join([*lines, *sorted(described)]).splitlines(), printed


def compare_case(name, case, mode, venv, root, flags):
    """Return a summary of the comparison, and the diff if the result is unexpected."""
    remark, pattern = case.get("except", {}).get(mode, ("", None))
    if pattern:
        case = case | {"varies": [*case.get("varies", ()), pattern]}
    marking = ["-p", "mark_all"] if mode == "marked" else []
    plain, plain_output = run_case(case, venv, root, [*marking, "--no-sandbox"])
    if missing := [text for text in case["shows"] if text not in "\n".join([*plain, plain_output])]:
        return "broken case", [*plain, f"{name} did not show {missing} under plain pytest"]
    only = ["--sandbox-marked-only"] if mode == "marked" else []
    sandboxed, printed = run_case(
        case, venv, root, [*marking, *flags, *only, *case.get("needs", ())]
    )
    if reason := case.get("refused", {}).get(mode):
        is_refused = reason in printed and "exit status 4" in sandboxed
        return (f"refused: {reason}", []) if is_refused else ("not refused", sandboxed)
    if plain != sandboxed:
        return "differs", list(difflib.unified_diff(plain, sandboxed, "plain", mode, lineterm=""))
    if not case.get("hides_summary") and not re.search(r"\d+ tests? ran on \w+", printed):
        return "not sandboxed", sandboxed
    needs = "".join(f", with `{flag}`" for flag in case.get("needs", ()))
    return f"same{needs}" + (remark and f", but {remark}"), []


def get_version(name, venv):
    code = f"import importlib.metadata as it; print(it.version({name!r}))"
    return subprocess.check_output([venv / "bin" / "python", "-c", code], text=True).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the plugins to run (default: all)")
    parser.add_argument("--write", action="store_true", help="put the table into the docs")
    parser.add_argument("--venvs", type=Path, help="keep the environments in this directory")
    arguments, _, flags = shlex.join(sys.argv[1:]).partition("-- ")
    options = parser.parse_args(shlex.split(arguments))
    flags = shlex.split(flags) or ["--sandbox-provider=native"]
    cases = tomllib.loads((HERE / "cases.toml").read_text())
    if unknown := set(options.names) - cases.keys():
        parser.error(f"no case for {', '.join(sorted(unknown))}")
    if options.write and options.names:
        parser.error("--write needs every plugin")
    rows, failures = (
        ["| Plugin | What is tried | Whole run | Marked tests |", "|---|---|---|---|"],
        0,
    )
    with tempfile.TemporaryDirectory() as temp:
        for name in options.names or sorted(cases):
            venv = ensure_venv(name, cases[name], options.venvs or Path(temp))
            cells = [f"{name} {get_version(name, venv)}", cases[name]["tries"]]
            for mode in ("whole", "marked"):
                summary, problem = compare_case(
                    name, cases[name], mode, venv, Path(temp, "top"), flags
                )
                cells.append(summary)
                failures += bool(problem)
                print(
                    f"{name}, {mode}: {summary}",
                    *(line[:300] for line in problem),
                    sep="\n",
                    flush=True,
                )
            rows.append(f"| {' | '.join(cells)} |")
    if options.write and not failures:
        PAGE.write_text(TABLE.sub(lambda _: "\n".join(rows) + "\n", PAGE.read_text()))
    print(f"{len(rows) - 2} plugins, {failures} unexpected results")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
