"""`pytest-sandbox record`, run on simulated machines."""

import json
import tomllib

from pytest_sandbox import cli, detect


def test_a_recording_is_detected_as_the_machine_was(each_provider, fake_provider, tmp_path):
    before = detect()
    assert cli.main(["record", "mine", "-o", str(tmp_path)]) == 0
    replay = fake_provider(tmp_path / "mine.toml")
    assert replay.provider == each_provider.provider
    assert (detect().layers, detect().confidence) == (before.layers, before.confidence)


def test_secrets_are_left_out_and_identifiers_replaced(fake_provider, tmp_path, capsys):
    secrets = {"E2B_API_KEY": "quokka", "ACME_URL": "https://me:quokka@host", "OTHER": "quokka"}
    private = {"FLY_MACHINE_ID": "9f8e7d6c", "FLY_ALLOC_ID": "9f8e7d6c", "ACME_TEAM": "wombat"}
    fake_provider(
        "kubernetes",
        "aws",
        env=secrets | private | {"FLY_REGION": "gru", "FLY_IP": "10.9.8.7", "ACME_É": "\x7f\udce9"},
        files={
            "/etc/acme": "owner=wombat\n",
            "/sys/class/dmi/id/board_asset_tag": "i-9f8e7d6c",
            "/proc/1/environ": "DB=quokka\0container=lxc\0",
        },
        user="wombat",
        hostname="wombat-box",
    )
    options = ["--env", "ACME_*", "--file", "/etc/acme", "--json", "-o", str(tmp_path)]
    assert cli.main(["record", "Acme", *options]) == 0
    assert json.loads(capsys.readouterr().out)["left_out"] == ["ACME_URL", "E2B_API_KEY"]
    text = (tmp_path / "acme.toml").read_text()
    assert not [word for word in ("quokka", "wombat", "9f8e7d6c", "10.9.8.7") if word in text]
    recorded = tomllib.loads(text)
    assert recorded["env"]["FLY_REGION"] == "gru"
    assert recorded["env"]["FLY_MACHINE_ID"] == recorded["env"]["FLY_ALLOC_ID"]
    assert recorded["files"]["/etc/acme"] == f"owner={recorded['user']}\n"


def test_on_the_real_machine(tmp_path, monkeypatch, fake_provider, capsys):
    monkeypatch.chdir(tmp_path)
    real = detect().layers
    assert cli.main(["record", "here"]) == 0
    assert cli.main(["record", "here"]) == cli.main(["record", "../x"]) == cli.USAGE_ERROR
    assert "--force" in capsys.readouterr().err
    fake_provider("here.toml")
    assert detect().layers == real
