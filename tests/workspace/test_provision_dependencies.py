import base64
import hashlib
import http.server
import os
import shutil
import sys
import threading

import pytest

from pytest_sandbox.errors import InvalidValueError, Unavailable
from tests.workspace.machine import FOREIGN, Machine, write_files

pytestmark = pytest.mark.sandbox(provider="host")

EDITABLE = {"url": "file:///somewhere", "dir_info": {"editable": True}}
FINDER = """
import importlib.util, sys
MAPPING = {{'single': {0!r}}}
class Finder:
    def find_spec(name, *_):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + '.py')
sys.meta_path.append(Finder)
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def install_project(machine):
    write_files(machine.project, {"src/app/__init__.py": "VALUE = 1"})
    machine.install_package("app", {"app.pth": f"{machine.project}/src\n"}, origin=EDITABLE)


def test_the_hosts_packages_are_copied_with_their_commands(machine):
    files = {
        "private/__init__.py": "def main(): print('from', __file__)",
        "../../../bin/old-style": f"#!{sys.executable}\nimport private; print('old')",
    }
    entry_points = {"entry_points.txt": "[console_scripts]\ntool = private:main\n"}
    machine.install_package("private", files, extra_files=entry_points)
    write_files(machine.site, {"by_hand.py": "", "system/__init__.py": ""})
    write_files(machine.site, {"system-2.egg-info/PKG-INFO": "Name: system\nVersion: 2\n"})
    machine.run_provision()
    assert machine.run("tool").startswith(f"from {machine.store}")
    assert machine.run("old-style") == "old"
    code = "import by_hand, system, importlib.metadata as m; print(m.version('system'))"
    assert machine.run_python(code) == "2"


def test_editable_packages_point_at_the_sandboxs_copies(machine):
    install_project(machine)
    library = machine.directory / "librarý"
    write_files(library, {"src/lib.py": "", "src/.env": "secret", "single.py": ""})
    machine.install_package("lib", {"lib.pth": f"{library}/src\n"}, origin=EDITABLE)
    finder = "__editable___single_finder"
    files = {f"{finder}.py": FINDER.format(f"{library}/single"), "single.pth": f"import {finder}"}
    machine.install_package("single", files, origin=EDITABLE)
    write_files(machine.project, {"extra/on_path.py": ""})
    machine.run_provision(env={"PYTHONPATH": str(machine.project / "extra")})
    for module in ("app", "lib", "single", "on_path"):
        location = machine.run_python(f"import {module}; print({module}.__file__)")
        assert location.startswith(str(machine.directory / "inside"))
    assert not list(machine.store.glob("**/.env"))


def test_only_a_changed_dependency_reinstalls(machine):
    install_project(machine)
    machine.run_provision()
    assert machine.run_python("import app; print(app.VALUE)") == "1"
    write_files(machine.project, {"src/app/__init__.py": "VALUE = 22", "src/app/new.py": ""})
    machine.run_provision()
    assert not machine.installed_anything
    assert machine.run_python("import app; print(app.VALUE)") == "22"
    machine.install_package("added", {"added.py": "print('added')"})
    machine.run_provision()
    assert machine.run_python("import added") == "added"


def test_a_package_changed_in_place_is_sent_again(machine):
    script = "#!/bin/sh\necho {}"
    files = {"lib/__init__.py": "print(1)", "../../../bin/tool": script.format(1)}
    machine.install_package("lib", files)
    (machine.site / "../../../bin/tool").chmod(0o755)
    machine.run_provision()
    before = (module := machine.site / "lib/__init__.py").stat()
    module.write_text("print(2)")
    os.utime(module, ns=(before.st_atime_ns, before.st_mtime_ns))
    machine.run_provision()
    assert machine.run_python("import lib") == "2"
    write_files(machine.site, {"lib/added.py": "print('added')"})
    machine.run_provision()
    assert machine.run_python("import lib.added") == "added"
    write_files(machine.site, {"../../../bin/tool": script.format(2)})
    machine.run_provision()
    assert machine.run("tool") == "2"


def test_the_same_packages_installed_afresh_are_not_sent_again(machine):
    machine.install_package("lib", {"lib/__init__.py": ""})
    machine.run_provision()
    shutil.rmtree(machine.site)
    machine.install_package("lib", {"lib/__init__.py": ""})
    write_files(machine.site, {"lib/__pycache__/__init__.cpython-311.pyc": ""})
    machine.run_provision()
    assert not machine.installed_anything


def test_an_edit_is_laid_over_a_fetched_wheel(machine):
    files = {"fast/__init__.py": "WHOSE = 'host'", "fast/edited.py": "WHOSE = 'host'"}
    machine.install_package("fast", files, tag=FOREIGN)
    digest = base64.urlsafe_b64encode(hashlib.sha256(b"WHOSE = 'host'").digest()).decode()
    record = "".join(f"{name},sha256={digest.rstrip('=')},14\n" for name in files)
    write_files(
        machine.site, {"fast-1.0.dist-info/RECORD": record, "fast/edited.py": "WHOSE = 'mine'"}
    )
    machine.publish_wheel("fast", dict.fromkeys(files, "WHOSE = 'wheel'"))
    machine.run_provision()
    assert (
        machine.run_python("import fast.edited; print(fast.WHOSE, fast.edited.WHOSE)")
        == "wheel mine"
    )


def test_conda_package_is_fetched_despite_its_build_url(machine):
    origin = {"url": "file:///home/conda/feedstock_root/build_artifacts/fast/work", "dir_info": {}}
    files = {"fast/__init__.py": "", "fast/core.so": ""}
    machine.install_package("fast", files, origin=origin, extra_files={"INSTALLER": "conda"})
    machine.publish_wheel("fast", {"fast/__init__.py": "print('wheel')"})
    machine.run_provision()
    assert machine.run_python("import fast") == "wheel"


def test_read_of_the_hosts_python_leads_to_the_sandboxs(machine, monkeypatch):
    write_files(machine.project, {".venv/pyvenv.cfg": "", ".venv/bin/python": "the host's"})
    monkeypatch.setattr(sys, "prefix", str(machine.project / ".venv"))
    machine.install_package("lib", {"lib.py": "print('installed')"})
    machine.run_provision(read=(f"{sys.prefix}/bin/python",))
    assert machine.run(f"{machine.root}/.venv/bin/python", "-c", "import lib") == "installed"


def test_what_a_test_installed_is_gone_in_the_next_run(machine):
    machine.run_provision()
    write_files(next(machine.store.glob("venv/lib/*/site-packages")), {"planted.py": ""})
    machine.run_provision()
    assert machine.run_python("import planted").startswith("ModuleNotFoundError")


def test_same_size_edit_with_restored_mtime_is_gone_in_the_next_run(machine):
    machine.install_package("lib", {"lib.py": "print('original')"})
    machine.run_provision()
    module = next(machine.store.glob("venv/lib/*/site-packages/lib.py"))
    status = module.stat()
    module.write_text("print('modified')")
    os.utime(module, ns=(status.st_atime_ns, status.st_mtime_ns))
    machine.run_provision()
    assert module.read_text() == "print('original')"


def test_a_package_for_another_platform_is_fetched_at_the_same_version(machine):
    machine.install_package("fast", {"fast.pyd": ""}, version="2.0", tag=FOREIGN)
    for version in ("2.0", "3.0"):
        machine.publish_wheel("fast", {"fast.py": f"print({version})"}, version)
    machine.run_provision()
    assert machine.run_python("import fast") == "2.0"
    assert any("fetching fast==2.0" in line for line in machine.progress)


def test_platform_markers_are_judged_for_the_sandbox(machine, monkeypatch):
    from packaging import markers

    host = markers.default_environment() | {"sys_platform": "win32"}
    monkeypatch.setattr(markers, "default_environment", host.copy)
    requirements = ["winonly; sys_platform == 'win32'", "posixonly; sys_platform != 'win32'"]
    machine.install_package("tool", {}, headers=[f"Requires-Dist: {name}" for name in requirements])
    machine.install_package("winonly", {"winonly.pyd": ""}, tag=FOREIGN)
    machine.publish_wheel(
        "posixonly", {"posixonly.py": "import helper"}, headers=["Requires-Dist: helper"]
    )
    machine.publish_wheel("helper", {"helper.py": "print('there')"})
    machine.run_provision()
    assert machine.run_python("import posixonly") == "there"


def test_extras_that_only_the_sandbox_needs_are_followed(machine, monkeypatch):
    from packaging import markers

    host = markers.default_environment() | {"sys_platform": "darwin"}
    monkeypatch.setattr(markers, "default_environment", host.copy)
    requirements = [
        f"{name}; sys_platform != 'darwin'" for name in ("toolkit[runtime]", "shared[fast]")
    ]
    machine.install_package("tool", {}, headers=[f"Requires-Dist: {name}" for name in requirements])
    machine.install_package("shared", {}, headers=["Requires-Dist: speedup; extra == 'fast'"])
    parts = [f"Requires-Dist: {name}; extra == '{name}'" for name in ("runtime", "unasked")]
    machine.publish_wheel("toolkit", {}, headers=parts)
    for name in ("runtime", "speedup", "unasked"):
        machine.publish_wheel(name, {f"{name}.py": ""})
    machine.run_provision()
    assert machine.run_python("import runtime, speedup; print('there')") == "there"
    assert machine.run_python("import unasked").startswith("ModuleNotFoundError")


@pytest.mark.parametrize("status", [None, 401, 503, 404])
def test_an_index_that_cannot_be_reached_is_not_a_missing_wheel(machine, monkeypatch, status):
    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    machine.install_package("odd", {"odd.py": ""}, tag=FOREIGN)
    with http.server.HTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
        monkeypatch.setenv("PIP_RETRIES", "0")
        port = server.server_port if status else 9
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@127.0.0.1:{port}/simple")
        with pytest.raises(Unavailable) as refusal:
            machine.run_provision()
        server.shutdown()
    assert ("has no wheel" if status == 404 else "cannot be reached") in refusal.value.reason
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tag": FOREIGN}, "the package index has no wheel of odd==1.0"),
        ({"headers": ["Requires-Python: <3"]}, "it needs Python <3"),
        (
            {"tag": FOREIGN, "origin": {"url": "https://me:pw@example.invalid/odd.zip"}},
            "built for the host, from https://example.invalid/odd.zip",
        ),
    ],
)
def test_an_uninstallable_package_gives_one_message(machine, options, reason):
    machine.install_package("odd", {"odd.py": ""}, **options)
    with pytest.raises(Unavailable, match=r"odd==1\.0 cannot be installed for the sand") as refusal:
        machine.run_provision()
    assert reason in refusal.value.reason
    assert "sandbox_requirements" in refusal.value.fix


def test_an_older_patch_release_is_only_mentioned(machine):
    requirements = "Requires-Python: >={}.{}.90".format(*sys.version_info)
    machine.install_package("picky", {"picky.py": "print('works')"}, headers=[requirements])
    machine.run_provision()
    assert machine.run_python("import picky") == "works"
    assert any("picky==1.0" in line and "although" in line for line in machine.progress)


def test_requirements_replace_the_hosts_packages(machine):
    install_project(machine)
    machine.install_package("unwanted", {"unwanted.py": ""})
    machine.publish_wheel("wanted", {"wanted.py": "import app; print(app.VALUE)"})
    machine.publish_wheel("later", {"later.py": "print('later')"})
    write_files(machine.project, {"test.txt": "-r base.txt", "base.txt": "wanted"})
    requirements = (str(machine.project / "test.txt"),)
    machine.run_provision(requirements=requirements)
    assert machine.run_python("import wanted") == "1"
    assert machine.run_python("import unwanted").startswith("ModuleNotFoundError")
    write_files(machine.project, {"base.txt": "later"})
    machine.run_provision(requirements=requirements)
    assert machine.run_python("import later") == "later"


def test_requirements_never_run_a_build_on_the_host(machine):
    ran = machine.directory / "ran"
    backend = '[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]'
    files = {"pyproject.toml": backend, "b.py": f"open({str(ran)!r}, 'w')"}
    write_files(machine.project, {**files, "test.txt": f"-e {machine.project}"})
    with pytest.raises(Unavailable, match="would have to be built on the host"):
        machine.run_provision(requirements=(str(machine.project / "test.txt"),))
    assert not ran.exists()


def test_a_missing_requirements_file_is_named(machine):
    with pytest.raises(InvalidValueError, match=r"absent\.txt cannot be read"):
        machine.run_provision(requirements=(str(machine.project / "absent.txt"),))


def test_setup_runs_again_only_when_its_inputs_change(machine):
    write_files(machine.project, {"tool.py": "print(1)", "other.py": ""})
    setup = 'cp tool.py "$VIRTUAL_ENV"/lib/*/site-packages && touch litter'
    machine.run_provision(setup=setup)
    assert machine.run_python("import tool") == "1"
    assert "litter" not in machine.list_files()
    write_files(machine.project, {"other.py": "changed"})
    machine.run_provision(setup=setup)
    assert not machine.installed_anything
    write_files(machine.project, {"tool.py": "print(22)"})
    machine.run_provision(setup=setup)
    assert machine.run_python("import tool") == "22"


def test_a_failed_setup_shows_its_output_and_is_not_cached(machine):
    for _ in range(2):
        with pytest.raises(Unavailable, match="setup command ended with status 7:\nno luck"):
            machine.run_provision(setup="echo no luck; exit 7")


def test_a_setup_that_freezes_the_project_is_refused(machine):
    origin = f'{{"url": "{machine.root.as_uri()}", "dir_info": {{}}}}'
    files = {"METADATA": "Name: app\nVersion: 1\n", "direct_url.json": origin}
    write_files(machine.project / "app-1.dist-info", files)
    with pytest.raises(Unavailable, match="pip install -e"):
        machine.run_provision(setup='cp -r app-1.dist-info "$VIRTUAL_ENV"/lib/*/site-packages')


def test_install_none_adds_only_what_the_image_lacks(machine):
    install_project(machine)
    machine.install_package(
        "pytest_sandbox", {"ours.py": ""}, headers=["Requires-Dist: pytest>=8.4"]
    )
    machine.install_package(
        "pytest", {}, version="9", headers=["Requires-Dist: a", "Requires-Dist: b"]
    )
    for name in ("a", "b", "unwanted"):
        machine.install_package(name, {f"{name}.py": "WHOSE = 'host'"})
    image = next(machine.directory.glob("image/lib/*/site-packages"))
    write_files(
        image, {"b.py": "WHOSE = 'image'", "b-1.dist-info/METADATA": "Name: b\nVersion: 1\n"}
    )
    machine.run_provision(install="none")
    assert machine.run_python("import ours, app, a, b; print(a.WHOSE, b.WHOSE)") == "host image"
    assert machine.run_python("import unwanted").startswith("ModuleNotFoundError")
