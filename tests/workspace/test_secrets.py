import base64
import json
import os
import socket
import time

import pytest

from pytest_sandbox.filesystem.signature import is_cacheable, wait_for_timestamp_tick
from pytest_sandbox.workspace.secrets import private_keys
from pytest_sandbox.workspace.secrets import scan as secrets
from pytest_sandbox.workspace.secrets.scan import SecretScan, find_hidden_paths, scrub_git_configs
from tests.providers.native.machines import commit_all, run_git, write_files

LINE = base64.b64encode(bytes(range(40, 88))).decode()


def format_pem(label, body=f"{LINE}\n{LINE}"):
    return f"-----BEGIN {label}-----\n{body}\n-----END {label}-----\n"


def to_base64(text):
    return base64.b64encode(text.encode()).decode()


KEY, CERTIFICATE = format_pem("PRIVATE KEY"), format_pem("CERTIFICATE")
HEADER, _, _, FOOTER = KEY.splitlines()
KEYS = {
    **{
        label: format_pem(f"{label} PRIVATE KEY") for label in ("RSA", "EC", "OPENSSH", "ENCRYPTED")
    },
    "with a passphrase": format_pem(
        "RSA PRIVATE KEY", f"Proc-Type: 4,ENCRYPTED\nDEK: A,B\n\n{LINE}"
    ),
    "PGP": format_pem("PGP PRIVATE KEY BLOCK", f"Comment: https://example.invalid\n\n{LINE}"),
    "SSH2": f'---- BEGIN SSH2 ENCRYPTED PRIVATE KEY ----\nComment: "a"\n{LINE}',
    "PuTTY": "PuTTY-User-Key-File-3: ssh-ed25519\r\nEncryption: none",
    "age": "# public key: age1\nAGE-SECRET-KEY-1" + "Q7" * 29,
    "short": "key: " + format_pem("PRIVATE KEY", "short"),
    "cut short": f"{HEADER}\nMIIE",
    "CRLF": "a\r\n" + KEY.replace("\n", "\r\n"),
    "after a certificate": CERTIFICATE + KEY,
    "JSON": json.dumps({"private_key": KEY}),
    "JSON in JSON": json.dumps([json.dumps([KEY])]),
    "YAML": "key: |\n  " + KEY.replace("\n", "\n  "),
    "one line": "KEY=" + KEY.replace("\n", " "),
    "source": "KEY = (\n" + "".join(f"    b{line!r}\n" for line in KEY.splitlines(True)) + ")",
    "kubeconfig": f"certificate-data: {to_base64(CERTIFICATE)}\nkey-data: {to_base64(KEY)}\n",
    "base64 of JSON": base64.encodebytes(json.dumps({"a": "b" * 99, "key": KEY}).encode()),
    "UTF-16": KEY.encode("utf-16"),
    "JWK": json.dumps({"kty": "EC", "x": "a" * 43, "d": "b" * 43}),
    "XML": f"<RSAKeyValue><InverseQ>{LINE}</InverseQ></RSAKeyValue>",
    "archive": bytes(512) + KEY.encode() + bytes(512),
    "PKCS #1": bytes.fromhex("308204a30201000282010100"),
    "PKCS #8": bytes.fromhex("302e020100300506032b657004220420"),
    "encrypted PKCS #8": bytes.fromhex("30819b305706092a864886f70d01050d"),
    "PKCS #12": bytes.fromhex("308209df02010330820995"),
    "binary PGP": bytes.fromhex("9458046543210016092b06"),
}
NOT_KEYS = {
    "certificate": CERTIFICATE,
    "public key": format_pem("PUBLIC KEY"),
    "PGP": format_pem("PGP PUBLIC KEY BLOCK"),
    "prose": "Never commit a PRIVATE KEY.",
    "parser": f"HEAD = {HEADER!r}\nFOOT = {FOOTER!r}\nSALT = {LINE!r}",
    "test of a parser": f"assert text.startswith({HEADER!r})  # {'0a' * 32}",
    "template": "pem = f" + repr(format_pem("PRIVATE KEY", "{body}")),
    "manual": "".join(
        f"Say: {format_pem('PRIVATE KEY', body)}" for body in ("MII...", "XXXX", "YOUR_KEY")
    ),
    "PuTTY's parser": 'if line.startswith("PuTTY-User-Key-File-2"): pass',
    "kubeconfig": f"certificate-authority-data: {to_base64(CERTIFICATE)}",
    "JWK": json.dumps({"kty": "RSA", "n": "a" * 300, "e": "AQAB"}),
    "DER certificate": bytes.fromhex("30820303308201eba003020102"),
    "DER request": bytes.fromhex("308202513082013902010030"),
    "library": b"\x7fELF" + KEY.encode(),
}


def list_hidden(root, in_git=False, **options):
    paths = find_hidden_paths(str(root), in_git=in_git, **options)
    return [os.path.relpath(path, root) for path in paths]


def test_credential_files_are_known_by_name(tmp_path):
    names = """.env .ENV.Local .envrc prod.env .pypirc .npmrc _netrc a/b/x.tfstate x.tfstate.backup
        id_rsa id_ed25519_work store.p12 .aws/config .ssh/a/b .envs/.production/.django
        .streamlit/secrets.toml Secrets.YAML secrets.yaml.bak credentials.json config/master.key
        terraform.tfvars a.auto.tfvars.json terraform.tfvars~ .terraformrc kubeconfig a.kubeconfig
        application_default_credentials.json token.pickle .htpasswd work.ovpn"""
    secret = dict.fromkeys(names.split(), "")
    names = """env.py id_rsa.pub id_rsa_parser.py environment.yml secrets.py credentials.py
        secrets/__init__.py kubeconfig.py secrets.toml.example main.tf tokenizer.json keyboard.yml
        added_tokens.json local_settings.py config/credentials.yml.enc"""
    harmless = dict.fromkeys(names.split(), "token = 'hunter2'")
    assert list_hidden(write_files(tmp_path, secret | harmless)) == sorted(secret)


@pytest.mark.parametrize(
    ("name", "secret", "harmless"),
    [
        ("token.json", '{"refresh_token": "hunter2"}', '{"token": 5, "token_type": "bearer"}'),
        ("client_secret_12.json", '{"web":{"client_secret":"hunter2"}}', '{"client_secret": null}'),
        ("pip.conf", "index-url = https://me:hunter2@host/", "index-url = https://host:80/"),
        (".yarnrc.yml", "npmAuthToken: hunter2", 'npmAuthToken: "${TOKEN}"'),
        ("config/database.yml", "password: hunter2", "password:\nhost: <%= ENV['HOST'] %>"),
        ("config/credentials/production.key", "0a" * 16, format_pem("PUBLIC KEY")),
        ("settings.xml", "<password>hunter2</password>", "<password>${env.A}</password>"),
        ("secrets/database.txt", "hunter2\n", "Put the password here."),
        ("openai_key.txt", "hunter2", ""),
        ("server.pem", KEY, format_pem("CERTIFICATE", f"{LINE}\n9pw==")),
    ],
    ids=lambda value: value[:12],
)
def test_some_files_are_secret_only_with_a_credential(tmp_path, name, secret, harmless):
    write_files(tmp_path, {f"a/{name}": secret, f"b/{name}": harmless})
    assert list_hidden(tmp_path) == [f"a/{name}"]


SCRIPTS_WITH_A_CREDENTIAL = {
    "env.sh": "export DB_PASSWORD=hunter2\r\n",
    "a.bash": "STRIPE_SECRET_KEY='tr0ub4dor &$3'",
    "b.sh.bak": 'PGPASSWORD="correcthorse" psql',
    "c.sh": ': "${API_TOKEN:=a1b2c3d4}"; export API_TOKEN=${API_TOKEN:-a1b2c3d4}',
    "d.sh": "export DATABASE_URL=postgres://app:hunter2@db/app",
    "e.sh": "export GH=ghp_" + "a1" * 18,
    "f.fish": "set -gx API_TOKEN a1b2c3d4",
    "g.ps1": '$env:ApiKey = "a1b2c3d4"',
    "h.cmd": 'set "db_password=hunter2"',
    "deploy": "#!/usr/bin/env bash\nAWS_SECRET_ACCESS_KEY=a1/b2+c3d4 aws s3 ls",
    ".localrc": "# mine\nexport npm_token=a1b2c3d4",
    "docker-compose.override.yml": "services:\n  db:\n    environment:\n      DB_PASS: hunter2\n",
    "compose.yaml": '    environment:\n      - "SMTP_PASSWORD=hunter2"\n',
    "i.sh": 'export DB_PASSWORD="p@ss(w;rd{!"',
    "j.sh": r'export DB_PASSWORD="Zq8\$1hhs"',
    "k.sh": "export AWS_SECRET_ACCESS_KEY=/" + "a1B/" * 9 + "c2d",
    "l.sh": "export API_TOKEN_GITHUB=a1b2c3d4",
    "m.sh": "mysql --password=hunter2",
    "n.sh": "export DB_PASSWORD=Pässwort123",
    "local.mk": "API_TOKEN := a1b2c3d4",
    "env.prod": "API_TOKEN=a1b2c3d4",
    ".flaskenv": "FLASK_DEBUG=1\r\nAPI_TOKEN=a1b2c3d4",
    "venv/bin/activate": "deactivate () { :; }\nexport API_TOKEN=a1b2c3d4",
    "compose.a.yml": "environment: {DB_PASSWORD: hunter2}",
    "compose.b.yml": "- spring.datasource.password=hunter2",
    "compose.c.yml": "command: redis-server --requirepass hunter2",
    "compose.d.yml": 'Db: "Server=db;User=sa;Password=hunter2;"',
}
HARMLESS_SCRIPTS = {
    "run.sh": """TOKEN=$(cat file); export PASSWORD="$1" SECRET=${SECRET:?missing}
        PASS=PASSED; USE_AUTH=kerberos; TOKEN_FILE=token.dat; CACHE_KEY=linux-3.11; token=keyword
        export GOOGLE_APPLICATION_CREDENTIALS=/run/account.json SSH_KEY=~/.ssh/id_ed25519_work
        echo "Password: missing"; echo "usage: API_TOKEN=your-token $0"; SECRET=prefix-$RANDOM
        git clone https://ci:$TOKEN@host/a; curl -H "Authorization: Bearer $TOKEN"
        export AWS_ACCESS_KEY_ID=AKIAIOSFODNN7EXAMPLE""",
    "docker-compose.yml": """
        POSTGRES_PASSWORD: postgres
        MYSQL_ROOT_PASSWORD: ${ROOT_PASSWORD:-example}
        POSTGRES_PASSWORD_FILE: /run/secrets/db
        DATABASE_URL: postgres://app:app@db/app
        secrets:
          - db_password""",
    "setup.sh": r"""grep "PASSWORD=" settings | cut -d "=" -f 2; TOKEN="\$TOKEN"
        SECRET="{{ vault_secret }}"; GPG_KEY_ID=0123456789ABCDEF; S3=${S3_PASSWORD:-minio123}""",
    "venv/pyvenv.cfg": "",
    "notes": "PASSWORD=hunter2 is a bad choice",
}


def test_script_is_hidden_only_if_it_assigns_a_literal_credential(tmp_path):
    write_files(tmp_path, SCRIPTS_WITH_A_CREDENTIAL | HARMLESS_SCRIPTS)
    (tmp_path / "utf16.ps1").write_text(SCRIPTS_WITH_A_CREDENTIAL["g.ps1"], encoding="utf-16")
    assert list_hidden(tmp_path) == sorted([*SCRIPTS_WITH_A_CREDENTIAL, "utf16.ps1"])


def test_credentials_in_node_modules_are_hidden_and_package_files_are_not(tmp_path, monkeypatch):
    secret = {
        "a/.npmrc": "//host/:_authToken=hunter2",
        "@b/c/node_modules/d/.env": "",
        "e/id_rsa": KEY,
    }
    harmless = {
        "f/.npmrc": "package-lock=false",
        "f/.env.example": "TOKEN=",
        "f/credentials.json": '{"type": "object"}',
        "f/server.key": KEY,
    }
    root = write_files(tmp_path / "node_modules", secret | harmless)
    real_time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() + 3600 * 10**9)
    assert list_hidden(tmp_path) == sorted(f"node_modules/{name}" for name in secret)
    wait_for_timestamp_tick(str(tmp_path))
    write_files(root, added := {"f/.npmrc": "_password=hunter2", "f/.netrc": ""})
    assert list_hidden(tmp_path) == sorted(f"node_modules/{name}" for name in secret | added)


def test_credentials_in_other_generated_directories_are_hidden(tmp_path):
    site = ".venv/lib/python3/site-packages"
    secret = [f"{site}/.env", f"{site}/a/.env.local", "src/__pycache__/.env", ".hypothesis/.netrc"]
    installed = {f"{site}/b/.env": "", f"{site}/b-1.dist-info/RECORD": "b/.env,hash,0\n"}
    write_files(tmp_path, dict.fromkeys(secret, "") | installed | {".venv/pyvenv.cfg": ""})
    assert list_hidden(tmp_path) == sorted(secret)


def test_short_passwords_are_hidden_or_scrubbed(tmp_path):
    secret = {
        "a.sh": "export DB_PASSWORD=x7k",
        "b.sh": "psql postgres://app:x7k@db.test/app",
        "compose.yml": "environment:\n  DB_PASS: 'x7k'",
        "password.txt": "x7k\n",
    }
    config = "[remote]\nurl = https://me:x7k@git.test/a\n[http]\nproxy = me:x7k@proxy.test:80\n"
    repositories = [".git", "node_modules/a/.git", "vendor/site-packages/a/.git"]
    write_files(tmp_path, secret | {"c.sh": "ALLOW_EMPTY_PASSWORD=yes\nPASS=2\nTOKEN=a"})
    for repository in repositories:
        write_files(tmp_path / repository, {"HEAD": "", "config": config})
    assert list_hidden(tmp_path) == sorted(secret)
    assert SecretScan(str(tmp_path), in_git=False).scrub_git_configs() == {
        f"{tmp_path}/{repository}/config": config.replace("me:x7k@", "").encode()
        for repository in repositories
    }


@pytest.mark.parametrize("name", ["notes", "server.key.bak", "module.py"])
@pytest.mark.parametrize("contents", [KEYS, NOT_KEYS], ids=["keys", "others"])
def test_a_private_key_is_known_by_its_form(tmp_path, name, contents):
    for kind, content in contents.items():
        (tmp_path / kind).mkdir()
        (tmp_path / kind / name).write_bytes(content.encode() if type(content) is str else content)
    detected = {os.path.dirname(path) for path in list_hidden(tmp_path)}
    assert detected == (set(KEYS) if contents is KEYS else set())


def test_a_key_is_found_anywhere_in_a_text(tmp_path):
    block = private_keys._BLOCK_SIZE
    offsets = [edge + shift for edge in (block, 2 * block) for shift in range(-100, 20, 7)]
    write_files(
        tmp_path, {str(offset): "." * offset + KEY + "." * block for offset in (*offsets, 3 << 20)}
    )
    assert len(list_hidden(tmp_path)) == len(offsets) + 1


def test_of_a_huge_file_only_the_ends_are_read(tmp_path):
    for name, offset in {"start": 9, "middle": 1 << 32, "end": (1 << 33) - 999}.items():
        with open(tmp_path / name, "wb") as file:
            file.truncate(1 << 33)
            os.pwrite(file.fileno(), KEY.encode(), offset)
    assert list_hidden(tmp_path) == ["end", "start"]


def test_a_modules_bytecode_is_hidden_with_it(tmp_path):
    compiled = ["__pycache__/keys.cpython-311.pyc", "__pycache__/keys_test.cpython-311.pyc"]
    write_files(tmp_path, {"keys.py": KEYS["source"], **dict.fromkeys(compiled, "")})
    assert list_hidden(tmp_path) == [compiled[0], "keys.py"]


def test_installed_packages_keep_their_keys(tmp_path):
    names = """.tox/a/lib/python3/site-packages/a/ca.key conda/lib/python3/test/key.pem
        vendor/proxy/ca.key vendor/mine.key conda/mine.key"""
    files = {"conda/conda-meta/history": "", "vendor/a-1.dist-info/RECORD": "proxy/ca.key,a,1\n"}
    write_files(tmp_path, files | dict.fromkeys(names.split(), KEY))
    assert list_hidden(tmp_path) == ["conda/mine.key", "vendor/mine.key"]


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The names of the project's files that were opened."""
    names, real_open = [], os.open

    def record_open(path, *arguments, **options):
        if str(path).startswith(str(tmp_path)):
            names.append(os.path.basename(path))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", record_open)
    return names


def test_only_a_changed_file_is_read_again(tmp_path, opened, monkeypatch):
    real_time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() + 3600 * 10**9)
    filler = "." * len(KEY)
    write_files(tmp_path, {"a": KEY, "b": filler, "c": filler, "d": KEY})
    if not is_cacheable(f"{tmp_path}/a"):
        pytest.skip("the temp directory is a tmpfs")
    wait_for_timestamp_tick(str(tmp_path))
    assert (list_hidden(tmp_path), len(opened)) == (["a", "d"], 4)
    opened.clear()
    assert (list_hidden(tmp_path), opened) == (["a", "d"], [])
    before = (tmp_path / "b").stat()
    write_files(tmp_path, {"b": KEY, "d": filler})
    os.utime(tmp_path / "b", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (list_hidden(tmp_path), sorted(opened)) == (["a", "b"], ["b", "d"])


def test_a_file_that_was_just_written_is_not_remembered(tmp_path, opened, monkeypatch):
    written = (write_files(tmp_path, {"a": "text"}) / "a").stat().st_ctime_ns
    monkeypatch.setattr(time, "time_ns", lambda: written + 1000)
    assert (list_hidden(tmp_path), list_hidden(tmp_path), opened) == ([], [], ["a", "a"])


def test_tracked_files_are_not_read_where_it_would_take_long(tmp_path, opened, monkeypatch):
    (tmp_path / ".env").symlink_to("untracked")
    commit_all(write_files(tmp_path, {"large": "." * (2 << 20), "small": KEY}))
    write_files(tmp_path, {"untracked": "text"})
    assert (list_hidden(tmp_path, in_git=True), "large" in opened) == (["untracked"], False)
    opened.clear()
    monkeypatch.setattr(secrets, "_MANY_FILES", 2)
    write_files(tmp_path, {"small": KEY * 2})
    assert (list_hidden(tmp_path, in_git=True), "small" in opened) == (["untracked"], False)


@pytest.mark.parametrize("directory", [".env", ".envs/one"])
def test_a_virtual_environment_is_no_secret(tmp_path, directory):
    assert (
        list_hidden(
            write_files(tmp_path, {f"{directory}/pyvenv.cfg": "", f"{directory}/bin/a": ""})
        )
        == []
    )


def test_sockets_and_pipes_are_hidden_unread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe.pem")
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind("database")
    assert list_hidden(tmp_path) == ["database", "pipe.pem"]


def test_tracked_files_are_test_data(tmp_path):
    commit_all(write_files(tmp_path, {".env.example": "", "é/a.pem": KEY}))
    write_files(tmp_path, {".env": "", "tests/.env": ""})
    assert list_hidden(tmp_path, in_git=True) == [".env", "tests/.env"]


def test_a_repository_that_tracks_nothing_has_no_test_data(tmp_path):
    run_git(write_files(tmp_path, {"tests/.env": ""}), "init")
    assert list_hidden(tmp_path, in_git=True) == ["tests/.env"]


def test_without_git_a_test_directory_holds_test_data(tmp_path):
    root = write_files(tmp_path / "tests", {".env": "", "src/Tests/data/.env": ""})
    assert list_hidden(root) == [".env"]


def test_a_links_target_is_hidden_with_it(tmp_path):
    write_files(tmp_path, {"settings": ""})
    (tmp_path / ".env").symlink_to("settings")
    (tmp_path / ".env.dangling").symlink_to("missing")
    assert list_hidden(tmp_path) == [".env", ".env.dangling", "settings"]
    assert list_hidden(tmp_path, revealed=[f"{tmp_path}/.env"]) == [".env.dangling"]


def test_naming_a_directory_does_not_reveal_what_it_holds(tmp_path):
    scan = SecretScan(str(write_files(tmp_path, {"deploy/.env": ""})), in_git=False)
    secret, directory = f"{tmp_path}/deploy/.env", f"{tmp_path}/deploy"
    assert (scan.get_hidden_paths([secret]), scan.get_hidden_paths([directory])) == ([], [secret])


def test_the_users_own_files_are_hidden(tmp_path, monkeypatch):
    files = ["me/.config/a", "me/.coveragerc", "me/test_a.py", "cache/pytest-sandbox/a"]
    write_files(tmp_path, dict.fromkeys(files, ""))
    monkeypatch.setenv("HOME", f"{tmp_path}/me")
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}/cache")
    assert list_hidden(tmp_path) == ["cache/pytest-sandbox", "me/.config"]


def test_git_credentials_are_scrubbed(tmp_path):
    config = """[remote "a"]
        url = https://me:hunter2@example.invalid/a
        pushurl = ssh://git@example.invalid/a
    [url "https://hunter2@example.invalid/"]
    [http] ExtraHeader = AUTHORIZATION: basic \\
        hunter2
    [credential]
        helper = !echo password=hunter2
    [github]
        oauth-token = hunter2
    """
    log = "0 1 me <me@example.invalid> pull https://hunter2@example.invalid/a"
    files = dict.fromkeys(["config", "modules/deep/er/config"], config)
    files |= dict.fromkeys(["FETCH_HEAD", "logs/HEAD", "logs/refs/heads/main"], log)
    write_files(tmp_path / ".git", {**files, "HEAD": "", "modules/deep/er/HEAD": ""})
    scrubbed = scrub_git_configs(str(tmp_path))
    assert set(scrubbed) == {f"{tmp_path}/.git/{name}" for name in files}
    assert b"hunter2" not in b"".join(scrubbed.values())
    for expected in (b"https://example.invalid/a", b"ssh://git@example.invalid/a", b"[http]"):
        assert expected in scrubbed[f"{tmp_path}/.git/config"]


def test_nested_repositories_are_scrubbed_too(tmp_path):
    write_files(tmp_path / "vendor/.git", {"HEAD": "", "config": "url = https://hunter2@host/"})
    scrubbed = SecretScan(str(tmp_path), in_git=False).scrub_git_configs()
    assert scrubbed == {f"{tmp_path}/vendor/.git/config": b"url = https://host/"}


def test_scrubbing_follows_no_link_out_of_the_project(tmp_path):
    write_files(tmp_path, {"private": "token = a\nmore = hunter2", "project/.git/HEAD": ""})
    (tmp_path / "project/.git/config").symlink_to(tmp_path / "private")
    assert scrub_git_configs(f"{tmp_path}/project") == {}


def test_no_program_of_the_repository_runs(tmp_path, monkeypatch):
    commit_all(write_files(tmp_path, {".env.example": ""}))
    write_files(tmp_path, {"git": f"#!/bin/sh\necho > {tmp_path}/ran\n"})
    (tmp_path / "git").chmod(0o755)
    run_git(tmp_path, "config", "core.fsmonitor", f"{tmp_path}/git")
    monkeypatch.setenv("PATH", f".:{os.environ['PATH']}")
    assert list_hidden(tmp_path, in_git=True) == []
    assert not (tmp_path / "ran").exists()
