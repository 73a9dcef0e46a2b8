"""Programs on PATH work wherever they are installed, and adjacent secrets are hidden."""

import os
import sysconfig
import venv

import pytest

from tests.providers.native.machines import start_guest, write_files

pytestmark = pytest.mark.sandbox(provider="host")
SHELL = "#!/bin/sh\n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("RUSTUP_HOME", "PYENV_ROOT"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def install_programs(home, programs, links=()):
    for name in programs:
        (write_files(home, programs) / name).chmod(0o755)
    for name, target in dict(links).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(target)


def set_path(monkeypatch, *directories):
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, directories), "/usr/bin", "/bin"]))


def test_each_kind_of_installation(mechanism, project, home, monkeypatch):
    tool, node = home / ".local/share/uv/tools/black", ".nvm/versions/node/v20"
    venv.create(tool, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(tool.relative_to(home))})
    here = '"$(dirname "$(readlink -f "$0")")"'
    programs = {
        "bin/plain": f"{SHELL}echo plain",
        f"{tool}/bin/black": f"#!{tool}/bin/python\nimport black",
        f"{node}/lib/node_modules/npm/cli": f"{SHELL}cat {here}/../dependency/index",
        ".pyenv/shims/shimmed": f'{SHELL}exec "{home}/.pyenv/libexec/pyenv"',
        ".pyenv/libexec/pyenv": f"{SHELL}cat {home}/.pyenv/versions/3/name",
        ".cargo/bin/rustup": f'{SHELL}cat "${{RUSTUP_HOME:-$HOME/.rustup}}/toolchains/stable"',
        ".local/bin/wrapper": f'{SHELL}exec {home}/apps/big/bin/big "$@"',
        "apps/big/bin/big": f"{SHELL}cat {here}/../share/data",
    }
    links = {
        ".local/bin/black": tool / "bin/black",
        f"{node}/bin/npm": "../lib/node_modules/npm/cli",
        ".cargo/bin/cargo": "rustup",
    }
    data = {
        f"{packages}/black.py": "print('black')",
        f"{node}/lib/node_modules/dependency/index": "npm\n",
        ".pyenv/versions/3/name": "shimmed\n",
        ".rustup/toolchains/stable": "cargo\n",
        "apps/big/share/data": "wrapper\n",
    }
    secrets = {
        "bin/.env": "secret",
        "bin/settings/api_token.txt": "secret-0123456789",
        ".cargo/credentials.toml": "secret",
        ".local/share/keyrings/login": "secret",
        ".local/share/uv/credentials/list": "secret",
        f"{node}/etc/npmrc": "secret",
        ".pyenv/.env": "secret",
        ".pyenv/versions/3/pip.conf": "https://me:secret@example.invalid",
        "apps/big/share/id_rsa": "secret",
        "apps/big/notes": "secret",
        "lib/notes": "secret",
        "notes": "secret",
    }
    install_programs(home, programs, links)
    write_files(home, data | secrets)
    directories = ("", "bin", ".local/bin", f"{node}/bin", ".pyenv/shims", ".cargo/bin")
    set_path(monkeypatch, *(home / name for name in directories))
    names = ["plain", "black", "npm", "shimmed", "cargo", "wrapper"]
    with start_guest(project) as guest:
        assert guest.get_value(f"[subprocess.getoutput(it) for it in {names}]") == names
        assert guest.get_value(f"[it for it in {[*secrets]} if read('{home}/' + it)]") == []
        assert guest.get_value(f"write('{home}/bin/plain')") is False


def test_a_project_cannot_open_the_host_through_path(mechanism, project, home, monkeypatch):
    install_programs(home, {"private/bin/script": SHELL, "other/bin/script": SHELL})
    install_programs(
        project, {"own/wrapper": f"#!{home}/private/bin/script"}, {"bin": home / "other/bin"}
    )
    install_programs(project, {}, {"own/link": home / "private/bin/script"})
    set_path(monkeypatch, project / "bin", project / "own")
    with start_guest(project) as guest:
        paths = [f"{home}/{name}/bin/script" for name in ("private", "other")]
        assert guest.get_value(f"[read(it) for it in {paths}]") == [None, None]
