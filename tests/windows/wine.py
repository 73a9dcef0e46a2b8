"""Runs tests on a Windows CPython under Wine, in a network namespace that has only loopback.

Needs `wine`, `micromamba`, `unshare` and `ip`. Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: pip reads environment markers as on this machine, so it would leave these out.
WINDOWS_ONLY = ["colorama", "pywin32"]
#: Later builds need bcryptprimitives.dll, which Wine 8 lacks.
FOR_WINE = ["cryptography<42"]
#: Wine 8 aborts on CopyFile2, which shutil uses. Its older sibling also bypasses `open`.
SITECUSTOMIZE = """
import _winapi

def copy(source, target, flags):
    import ctypes
    if not ctypes.windll.kernel32.CopyFileW(source, target, False):
        raise ctypes.WinError()

if hasattr(_winapi, "CopyFile2"):
    _winapi.CopyFile2 = copy
"""
# Wine wants a pipe for Python's streams, and its server must not outlive the namespace.
OFFLINE = 'ip link set lo up && "$@" </dev/null 2>&1 | cat; s=$?; wineserver -k; exit $s'


def install_packages(python, version, *arguments):
    target = ["--target", python / "Lib/site-packages", "--upgrade", "--quiet", "--no-compile"]
    wheels = ["--platform=win_amd64", f"--python-version={version}", "--only-binary=:all:"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *target, *wheels, *arguments], check=True
    )


def install_python(python, version):
    shutil.rmtree(python, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--platform=win-64", "--prefix", python]
    subprocess.run([*create, "--channel=conda-forge", f"python={version}"], check=True)
    shutil.rmtree(python / "lib", ignore_errors=True)  # to Wine, it is the same name as Lib
    (python / "Lib/sitecustomize.py").write_text(SITECUSTOMIZE)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for_tests = declared["dependency-groups"]["test"]
    install_packages(python, version, f"{ROOT}[all]", *for_tests, *WINDOWS_ONLY, *FOR_WINE)


def run_wine(prefix, *arguments, cwd):
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(prefix),
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        # Wine 8 aborts on Python's WMI queries. Without WMI, `platform` asks in the older way.
        "WINEDLLOVERRIDES": "mscoree,mshtml,wbemprox,winedbg.exe=",
        "WINEPATH": r"C:\python;C:\python\Library\bin",
    }
    offline = ["unshare", "--map-root-user", "--net", "bash", "-o", "pipefail", "-c", OFFLINE, "-"]
    return subprocess.run([*offline, "wine", *arguments], env=env, cwd=cwd).returncode


def make_prefix(prefix, version):
    (prefix / "drive_d").mkdir(parents=True, exist_ok=True)
    if run_wine(prefix, "winecfg", "-v", "win10", cwd=prefix):
        sys.exit("Wine did not start")
    install_python(prefix / "drive_c/python", version)
    # Z: would show this machine's /proc and /sys, which Windows does not have.
    (prefix / "dosdevices/z:").unlink(missing_ok=True)
    (prefix / "dosdevices/d:").symlink_to("../drive_d")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--directory", type=Path, required=True, help="where to keep the install")
    parser.add_argument("--windows-python", default="3.12", metavar="VERSION")
    options, for_pytest = parser.parse_known_args()
    if missing := [
        name for name in ("wine", "micromamba", "unshare", "ip") if not shutil.which(name)
    ]:
        sys.exit(f"install {', '.join(missing)} first")
    version = options.windows_python
    prefix = options.directory.resolve() / version
    if (prefix / "dosdevices/d:").exists():
        install_packages(prefix / "drive_c/python", version, "--no-deps", ROOT)
    else:
        make_prefix(prefix, version)
    # As on GitHub's runners, the project is on another drive than Python, home and temp.
    project = prefix / "drive_d/project"
    shutil.rmtree(project, ignore_errors=True)
    for directory in ("tests", "docs", "fixtures"):
        shutil.copytree(
            ROOT / directory, project / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / file, project)
    return run_wine(prefix, r"C:\python\python.exe", "-m", "pytest", *for_pytest, cwd=project)


if __name__ == "__main__":
    sys.exit(main())
