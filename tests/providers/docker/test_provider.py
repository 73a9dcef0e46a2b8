"""Container-specific behaviour that the conformance suite does not cover."""

import contextlib
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading

import pytest

from pytest_sandbox import cli
from pytest_sandbox.conformance.guest import finish_process, read_output_line
from pytest_sandbox.errors import SandboxError, Unavailable
from pytest_sandbox.providers.docker import PROVIDER, confinement, engine
from pytest_sandbox.providers.docker.engine import connect_engine
from pytest_sandbox.workspace.upload.remote import Remote
from tests.prerequisites import require_condition
from tests.providers.docker.engine import build_modified_image, list_project_leftovers
from tests.waiting import read_line, wait_until
from tests.workspace.machine import run_git, write_files

pytestmark = pytest.mark.sandbox(provider="host")


def get_refusal(start, **changes):
    with pytest.raises(Unavailable) as caught, start(**changes):
        pass
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("uid", [0, 1234])
def test_the_container_is_locked_down(start, project, monkeypatch, uid):
    monkeypatch.setattr(
        confinement, "get_container_user", lambda *_, **__: confinement.User(uid, uid, "me")
    )
    write_files(project.parent, {"beside.txt": "beside"})
    named = (str(project.parent / "beside.txt"),)
    with start(read=named) as guest:
        status = guest.get_value("dict(it.split(':\\t') for it in open('/proc/self/status'))")
        assert (int(status["CapEff"], 16), int(status["NoNewPrivs"])) == (0, 1)
        assert guest.get_value("os.getuid(), os.getcwd()") == (uid, str(project))
        assert guest.run("import pwd; print(pwd.getpwuid(os.getuid())[5])") == "/home/sandbox\n"
        closed = f"['/etc/x', '/usr/x', sys.prefix + '/x', {named[0]!r}]"
        assert guest.get_value(f"[path for path in {closed} if write(path)]") == []
        opened = "['x', os.environ['HOME'] + '/x', os.environ['TMPDIR'] + '/x', '/var/tmp/x']"
        assert guest.get_value(f"[path for path in {opened} if not write(path)]") == []
        assert guest.get_value(f"read({named[0]!r})") == "beside"
        guest.run("os.rename('package', 'renamed')")
        [container] = list_project_leftovers(project)
        settings = connect_engine().inspect_container(container.id)["HostConfig"]
    assert (settings["NetworkMode"], settings["PortBindings"] or None) == ("none", None)
    assert settings["PidsLimit"] > 0
    assert list_project_leftovers(project) == []


def test_network_gives_the_container_no_device_and_no_capability(start, project):
    with start() as closed, start(network=True) as opened:
        status = opened.get_value("read('/proc/self/status')")
        assert "CapPrm:\t0000000000000000" in status
        assert opened.get_value("read('/proc/1/environ'), write('/proc/1/mem', '')") == (
            None,
            False,
        )
        interfaces = "[name for _, name in socket.if_nameindex() if name.startswith('eth')]"
        assert (closed.get_value(interfaces), opened.get_value(interfaces)) == ([], [])
        assert closed.get_value("socket.gethostbyname(socket.gethostname())") == "127.0.0.1"


def test_a_read_file_joins_the_images_directory(start):
    with start(read=("/etc/shells", os.__file__)) as guest:
        assert guest.get_value(f"os.path.getsize({os.__file__!r})") == os.path.getsize(os.__file__)
        assert "root:" in guest.get_value("read('/etc/passwd')")
    assert "without hiding the image's files" in get_refusal(start, read=("/etc",))


def test_read_follows_links_out_of_the_project(start, project):
    write_files(project.parent, {"shared/rows": "rows", "keys/dev": "key", "keys/other": ""})
    (project / "data").symlink_to(project.parent / "shared")
    (project / ".env").symlink_to("../keys/dev")
    with start(read=(str(project / "data"), str(project / ".env"))) as guest:
        seen = guest.get_value("read('data/rows'), read('.env'), read('../keys/other')")
    assert seen == ("rows", "key", None)


def test_a_large_project_resends_only_what_changed(start, project, monkeypatch):
    user = confinement.User(1234, 1234, "me")
    monkeypatch.setattr(confinement, "get_container_user", lambda *_, **__: user)
    monkeypatch.setattr(confinement, "can_use_tmpfs", lambda *_: False)
    write_files(project, {f"data/{number}": str(number) for number in range(400)})
    sent = []
    send = Remote._send_file
    monkeypatch.setattr(
        Remote, "_send_file", lambda self, path: sent.append(path) or send(self, path)
    )
    with start() as guest:
        guest.run("write('data/1', 'spoiled')")
        store = [confinement.FILES, "/proc/1/cwd/v1"]
        assert guest.get_value(f"[path for path in {store} if os.path.exists(path)]") == []
    sent.clear()
    write_files(project, {"data/2": "changed"})
    with start() as guest:
        assert guest.get_value("read('data/1'), read('data/2')") == ("1", "changed")
    assert [path for path in sent if str(path).startswith(str(project))] == [
        str(project / "data/2")
    ]


def test_git_works_in_a_linked_work_tree(start, project):
    main = project.parent / "main"
    write_files(main, {"file": ""})
    for command in ("init", "commit --allow-empty -m first", "config http.extraheader hunter2"):
        run_git(main, *command.split())
    project.rename(project.parent / "unused")
    run_git(main, "worktree", "add", "--detach", str(project))
    with start() as guest:
        assert guest.get_value("read(read('.git').split(' ', 1)[1].strip() + '/HEAD')")
        assert "hunter2" not in guest.get_value(f"read('{main}/.git/config')")
        assert guest.get_value(f"read('{main}/file')") is None


def test_setup_prepares_the_image_without_keeping_the_project(start, project):
    write_files(project, {"tool": "#!/bin/sh\necho made by setup\n", ".env": "secret"})
    setup = "test ! -e .env && install tool /usr/local/bin"
    with start(setup=setup, read=(str(project / ".env"),)) as guest:
        assert guest.get_value("subprocess.check_output('tool')") == b"made by setup\n"
        [container] = [
            leftover for leftover in list_project_leftovers(project) if leftover.state == "running"
        ]
        image = connect_engine().inspect_container(container.id)["Image"]
    probe = connect_engine().create_container(
        image, ["-e", str(project)], entrypoint="test", network_disabled=True
    )
    connect_engine().start(probe["Id"])
    assert engine.import_sdk().from_env().api.wait(probe)["StatusCode"] == 1
    connect_engine().remove_container(probe)
    assert list_project_leftovers(project) == []
    connect_engine().remove_image(image)


def test_host_ports_carry_many_large_streams(start):
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(self.rfile.read()[::-1])

    code = """
        from concurrent.futures import ThreadPoolExecutor
        def exchange(port):
            data = os.urandom(2 << 20)
            with socket.create_connection(("localhost", port)) as link:
                link.sendall(data)
                link.shutdown(socket.SHUT_WR)
                return link.makefile("rb").read() == data[::-1]
        print(all(ThreadPoolExecutor(4).map(exchange, [int(sys.argv[1])] * 8)))
        print(greeting(("127.0.0.1", int(sys.argv[2]))))
    """
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server, socket.socket() as idle:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        idle.bind(("127.0.0.1", 0))
        ports = (server.server_address[1], idle.getsockname()[1])
        with start(host_ports=ports) as guest:
            assert guest.run(code, *map(str, ports)) == "True\nNone\n"
        server.shutdown()


def test_an_unread_stream_holds_up_no_other(start):
    with start() as guest:
        flood = guest.spawn("sys.stdout.buffer.write(bytes(20 << 20))")
        assert guest.get_value("1") == 1
        assert len(finish_process(flood).stdout) == 20 << 20


def test_a_container_that_is_killed_is_reported_as_lost(start, project):
    with start() as guest:
        process = guest.spawn("print('ready', flush=True); os.fork(); import time; time.sleep(600)")
        assert read_output_line(process) == "ready"
        connect_engine().kill(list_project_leftovers(project)[0].id)
        with pytest.raises(SandboxError, match="the container was lost"):
            finish_process(process)
        with pytest.raises(SandboxError, match="the container was lost"):
            guest.get_value("1")


OWNER = """
import os, signal, sys, time
from pytest_sandbox.providers.docker import PROVIDER, engine, watchdog
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.workspace.project import find_project
from tests.providers.docker.engine import make_image_policy

def pause(*_):
    print(flush=True)
    time.sleep(600)

request = Request(find_project(sys.argv[1]), make_image_policy(), {})
if sys.argv[2] == "created":
    engine.connect_engine().start = pause
if sys.argv[2] == "creating":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    PROVIDER.start(request).stop()  # the image is built by now
    create = engine.connect_engine().create_container_from_config
    def create_slowly(*arguments):
        reader, writer = os.pipe()
        if not os.fork():
            os.close(writer)
            os.read(reader, 1)  # returns when the owner has exited
            time.sleep(watchdog._ATTEMPTS + 1)  # the engine's latency outlasts the usual retries
            create(*arguments)
            os.write(1, b"created\\n")
            os._exit(0)
        pause()
    engine.connect_engine().create_container_from_config = create_slowly
sandbox = PROVIDER.start(request)
sandbox.spawn(["sleep", "600"], env={}, cwd="/")
if sys.argv[2] == "forked" and not os.fork():
    os.read(0, 1)
    os._exit(0)
pause()
"""


@pytest.mark.parametrize("moment", ["created", "running", "forked"])
def test_no_container_outlives_a_killed_owner(start, project, moment, pytestconfig):
    command = [sys.executable, "-c", OWNER, project, moment]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as owner:
        assert read_line(owner) == ""
        assert len(list_project_leftovers(project)) == 1
        owner.send_signal(signal.SIGKILL)
        wait_until(lambda: not list_project_leftovers(project))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nor_one_that_a_busy_engine_creates_afterwards(start, project, ending, pytestconfig):
    command = [sys.executable, "-c", OWNER, project, "creating"]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as owner:
        assert read_line(owner) == ""
        owner.send_signal(ending)
        assert read_line(owner) == "created"
        wait_until(lambda: not list_project_leftovers(project))


def test_the_sdk_alone_can_do_it_all(start, project, monkeypatch):
    """An engine that is not on a local socket uses only the SDK."""
    client = engine.import_sdk().from_env().api
    monkeypatch.setattr(engine, "_connect_cached", lambda *_: client)
    with start() as guest:
        data = os.urandom(3 << 20)
        assert finish_process(guest.sandbox.spawn(["cat"], env={}, cwd="/"), data) == (0, data, b"")
    assert list_project_leftovers(project) == []
    assert "could not get the image" in get_refusal(start, image=(("docker", "127.0.0.1:9/no"),))


def test_a_warm_start_does_not_import_the_sdk(start, project, pytestconfig):
    with start():
        pass
    code = OWNER.replace("\npause()", "\nsandbox.stop(); print('docker' in sys.modules)")
    command = [sys.executable, "-c", code, project, "running"]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath) == b"False\n"
    assert list_project_leftovers(project) == []


def test_an_engine_that_is_down(start, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", "unix:///absent.sock")
    assert get_refusal(start).startswith(
        "the Docker engine at unix:///absent.sock does not answer (No such file or directory)"
    )


def test_a_missing_image(start):
    name = "127.0.0.1:9/absent:1"
    assert f"could not get the image {name}" in get_refusal(start, image=(("docker", name),))


def test_an_image_with_no_python(start, project):
    with build_modified_image("rm /usr/bin/python3") as name:
        assert f"the image {name} has no Python" in get_refusal(start, image=(("docker", name),))
    assert list_project_leftovers(project) == []


def test_an_image_with_an_old_python(start):
    old = "import sys; sys.version_info = (3, 9); exec(sys.argv[-1])"
    script = f'#!/bin/sh\\nexec /usr/bin/python3 -c "{old}" "$@"'
    with build_modified_image(
        f"cd /usr/local/bin; printf '{script}' > python3; chmod +x python3"
    ) as name:
        assert "its Python is 3.9, and 3.11" in get_refusal(start, image=(("docker", name),))


def test_an_engine_with_no_gpu(start, project):
    if "nvidia" in str(connect_engine().info()).lower():
        pytest.skip("this engine has a GPU")
    assert get_refusal(start, gpu=True).startswith("the Docker engine has no GPU")
    assert list_project_leftovers(project) == []


def test_an_engine_on_another_disk_declines_only_outside_writes(start, project):
    """The client gets a private tmpfs, so the engine sees none of its files."""
    hidden = project.parent / "hidden"
    (hidden / "out").mkdir(parents=True)  # the engine's machine has a directory of the same name
    code = """if True:
        import os, sys
        from pytest_sandbox.conformance import Guest
        from pytest_sandbox.providers.docker import PROVIDER
        from pytest_sandbox.providers.protocol import Request
        from pytest_sandbox.workspace.project import find_project
        from tests.providers.docker.engine import make_image_policy
        top = os.environ["XDG_CACHE_HOME"] = sys.argv[1]
        os.mkdir(top + "/out"), os.mkdir(top + "/project")
        open(top + "/project/file", "w").write("sent")
        request = Request(find_project(top + "/project"), make_image_policy(), {})
        sandbox = PROVIDER.start(request)
        print(Guest(sandbox).get_value("read('file')"))
        sandbox.stop()
        PROVIDER.start(request._replace(policy=make_image_policy(write=(top + "/out",))))
    """
    script = 'mount -t tmpfs none "$0" && echo mounted && exec "$1" -c "$2" "$0"'
    command = ["unshare", "-rm", "sh", "-c", script, hidden, sys.executable, code]
    result = subprocess.run(command, capture_output=True, text=True)
    require_condition(result.stdout.startswith("mounted"), "mount namespaces")
    assert result.stdout == "mounted\nsent\n", result.stderr
    assert "because it does not share this machine's disk" in result.stderr


@pytest.mark.parametrize("name", ["out", "out/log"])
def test_a_bind_of_another_directory_is_declined(start, project, monkeypatch, name):
    """Simulate remote Podman, which binds an empty directory instead of the host's."""
    write_files(project.parent, {"out/log": "old"})
    (empty := project.parent / "empty").mkdir()
    path, create = str(project.parent / name), connect_engine().create_container_from_config
    with start(write=(path,)) as guest:
        guest.run(f"write({str(project.parent / 'out/log')!r}, 'new')")

    def create_elsewhere(config, name):
        for mount in config["HostConfig"].get("Mounts", ()):
            if mount.get("Source") == path:
                mount["Source"] = str(empty)
        return create(config, name)

    monkeypatch.setattr(connect_engine(), "create_container_from_config", create_elsewhere)
    assert "does not share this machine's disk" in get_refusal(start, write=(path,))
    assert {file.name: file.read_text() for file in (project.parent / "out").iterdir()} == {
        "log": "new"
    }
    assert list_project_leftovers(project) == []


def test_an_engine_on_a_port_gets_what_a_cloud_gets(start, project, monkeypatch):
    local = os.environ["DOCKER_HOST"].removeprefix("unix://")

    def forward_data(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as far:
                far.connect(local)
                threading.Thread(target=forward_data, args=(self.request, far), daemon=True).start()
                forward_data(far, self.request)

    names = [".git/HEAD", "local_settings.py", "dump.sql", "_version.py"]
    write_files(project, {".gitignore": "\n".join(names), **dict.fromkeys(names[1:], "")})
    run_git(project, "init")
    present = f"[path for path in {names} if os.path.exists(path)]"
    with start() as guest:
        assert guest.get_value(present) == names
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with monkeypatch.context() as patch:
            patch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.server_address[1]}")
            with start() as guest:
                assert guest.get_value(present) == ["_version.py"]
            assert list_project_leftovers(project) == []
        server.shutdown()


BUILDER = """
import sys
from pytest_sandbox.providers.docker import PROVIDER
from pytest_sandbox.providers.protocol import Request
from pytest_sandbox.workspace.project import find_project
from tests.providers.docker.engine import make_image_policy

def progress(line):
    print(line.split()[0], flush=True)
    sys.stdin.read()

policy = make_image_policy(image=(("docker", sys.argv[2]),))
PROVIDER.start(Request(find_project(sys.argv[1]), policy, {}, progress=progress)).stop()
"""


def test_runs_at_the_same_time_build_one_image(project, pytestconfig, create_cache):
    """Each run has its own cache directory, as CI jobs do. The first is killed mid-build."""
    with build_modified_image("true") as name, contextlib.ExitStack() as stack:
        runs = []
        for expected in ("installing", "waiting", "waiting", "waiting"):
            run = subprocess.Popen(
                [sys.executable, "-c", BUILDER, project, name],
                cwd=pytestconfig.rootpath,
                env=os.environ | {"XDG_CACHE_HOME": create_cache()},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            runs.append(stack.enter_context(run))
            assert read_line(run) == expected
        runs.pop(0).kill()
        for run in runs:
            run.stdin.close()
        assert "".join(run.stdout.read() for run in runs).count("installing") == 1
        assert [run.wait(120) for run in runs] == [0, 0, 0]
        base = connect_engine().inspect_image(name)["Id"]
        parents = [
            image["ParentId"].removeprefix("sha256:") for image in connect_engine().images(all=True)
        ]
        assert parents.count(base.removeprefix("sha256:")) == 1
        wait_until(lambda: not list_project_leftovers(project))


def test_ls_and_clean(start, project, capsys, monkeypatch):
    def run_cli(*words):
        assert cli.main([*words, "--provider=docker", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["items"]

    # Other runs may be using this engine.
    monkeypatch.setattr(PROVIDER, "leftovers", lambda: list_project_leftovers(project))
    write_files(project, {f"data/{number}": "" for number in range(400)})
    with start() as guest:
        listed = {(item["state"], item["in_use"]) for item in run_cli("ls")}
        assert listed == {("running", True), ("cached files", True)}
        assert [item["result"] for item in run_cli("clean")] == ["kept", "kept"]
        assert guest.get_value("1") == 1
    assert [(item["state"], item["result"]) for item in run_cli("clean")] == [
        ("cached files", "removed")
    ]
    assert run_cli("ls") == []
