"""Finding, reading and stacking profiles."""

import contextlib
import json

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_sandbox import simulate
from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.simulation import catalog, profile

V1 = "version = 1\n"


def test_built_in_profiles_say_where_their_facts_come_from():
    for name in catalog.list_names():
        read = profile.read_profile(f"{catalog.BUILT_IN}/{name}.toml")
        assert read.description and read.sources, name
    assert len(catalog.list_lookalikes()) >= 15
    assert not set(catalog.list_providers()) & {"none", *catalog.list_lookalikes()}


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("", ["'version' is missing", "version = 1"]),
        ("version = 2", ["'version' is 2", "upgrade"]),
        ("version = true", ["'version' is True"]),
        (V1 + "[files]\n/etc/x = 'a'", ["line 3", "quotes"]),
        (V1 + "[enw]", ["'enw'", "Did you mean 'env'?"]),
        (V1 + "[env]\nCI = 1", ["'env.CI'", "quotes"]),
        (V1 + "[env]\nA = 'a'\nuser = 'me'", ["'env.user'", "above the first [table]"]),
        (V1 + "[files]\nreplit.nix = ''", ["'files.replit'", "has a dot"]),
        (V1 + "[files]\n'/' = ''", ["'files'", "'/'"]),
        (V1 + "extends = 'docker'", ["'extends'", "a list"]),
        (V1 + "extends = ['dokcer']", ["'extends'", "Did you mean 'docker'?"]),
        (V1 + "extends = ['./mine.toml']", ["'extends' leads back"]),
        (V1 + "user = 'a:b'", ["'user'", "letters"]),
        (V1 + "inferred = ['X']", ["'inferred'", "'X'"]),
        (V1 + "provider = 'a'\nresembles = 'b'", ["'resembles'", "remove 'provider'"]),
        (V1 + "[metadata]\nprotocol = 'asw'", ["'metadata.protocol'", "Did you mean 'aws'?"]),
        (V1 + "[metadata]\nport = 8", ["'metadata.protocol' is missing"]),
        (V1 + "[metadata]\nhosts = ['name']", ["'metadata.hosts'", "IPv4"]),
        (V1 + "[metadata.documents]\nv1 = ''", ["'metadata.documents.v1'", "URL path"]),
        (V1 + "[kubernetes_api]\nversion = 1", ["'kubernetes_api.version'", "URL path"]),
        (V1 + "modules = ['a-b']", ["'modules'", "'a-b'"]),
        (V1 + "#" * (1 << 20), ["1 MiB"]),
        (V1 + "# \udce9", ["UTF-8"]),
    ],
    ids=lambda value: repr(value)[-30:] if isinstance(value, str) else "",
)
def test_a_broken_profile_names_its_file_key_and_fix(tmp_path, text, fragments):
    path = tmp_path / "mine.toml"
    path.write_text(text, errors="surrogateescape")
    with pytest.raises(InvalidValueError) as raised:
        catalog.resolve_names(["mine"], [tmp_path])
    assert all(fragment in str(raised.value) for fragment in [str(path), *fragments]), raised.value


@pytest.mark.parametrize(
    ("names", "options", "fragment"),
    [
        (["kubernets"], {}, "Did you mean 'kubernetes'?"),
        (["fly"], {}, "Did you mean 'fly.io'?"),
        ([], {}, "name a profile"),
        ([3], {}, "name a profile"),
        (["missing.toml"], {}, "missing.toml"),
        (["aws"], {"metadata": "timeuot"}, "Did you mean 'timeout'?"),
        (["aws"], {"env": ["A"]}, "give a dict"),
        (["aws"], {"env": {"A": 1}}, "'env.A'"),
        (["docker"], {"files": {"/.dockerenv/x": ""}}, "needs it to be a directory"),
    ],
)
def test_bad_arguments(names, options, fragment):
    with pytest.raises(InvalidValueError) as raised, simulate(*names, **options):
        pass
    assert fragment in str(raised.value)


def test_spelling_and_line_ends_do_not_matter(tmp_path):
    directory = tmp_path / "mes profils é"
    directory.mkdir()
    text = V1 + 'extends = [" Docker "]\n[files]\n"/a" = """\none\n"""\n'
    (directory / "My_Cloud.TOML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert catalog.resolve_names([" my-cloud", "AWS_XEN"], [directory]) == (
        str(directory / "My_Cloud.TOML"),
        "aws-xen",
    )
    assert catalog.load_environment(["my cloud"], [directory]).files["/a"] == b"one\n"


def test_resolved_names_load_without_the_search_path(tmp_path):
    for name, text in (("a/child", "extends = ['parent']"), ("b/parent", "extends = ['docker']")):
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.toml").write_text(V1 + text)
    paths = [tmp_path / "a", tmp_path / "b"]
    resolved = catalog.resolve_names(["child", "gcp"], paths)
    assert (
        catalog.load_environment(resolved).files
        == catalog.load_environment(["child", "gcp"], paths).files
    )


def test_a_users_profile_can_replace_and_extend_ours(tmp_path, fake_provider):
    path = tmp_path / "aws-imdsv1.toml"
    path.write_text(
        V1 + "extends = ['aws-imdsv1']\n[metadata.documents]\n"
        "'/latest/dynamic/instance-identity/document/region' = 'eu-west-1'"
    )
    url = "http://169.254.169.254/latest/dynamic/instance-identity/document"
    fake_provider(path)
    assert requests.get(url).json()["region"] == "eu-west-1"
    fake_provider("aws-imdsv1")
    assert requests.get(url).json()["region"] == "us-east-1"


def test_layers(fake_provider):
    simulation = fake_provider(("kubernetes", "gcp"))
    assert (simulation.name, simulation.provider) == ("kubernetes+gcp", "kubernetes")


WORDS = st.sampled_from(
    ["", "/", "/a", "aws", "plain", "10.0.0.1", "hosts", "protocol", "documents"]
)
VALUES = st.recursive(
    st.one_of(WORDS.map(json.dumps), st.sampled_from(["1", "true", "2026-01-01"])),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]"),
        st.dictionaries(WORDS, inner, max_size=3).map(
            lambda table: "{" + ", ".join(f'"{k}" = {v}' for k, v in table.items()) + "}"
        ),
    ),
    max_leaves=5,
)
KEYS = st.sampled_from("extends without dirs inferred env files dmi metadata user modules".split())  # noqa: SIM905


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(table=st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_toml_is_simulated_or_clearly_refused(tmp_path_factory, table):
    path = tmp_path_factory.getbasetemp() / "generated.toml"
    path.write_text(V1 + "".join(f"{key} = {value}\n" for key, value in table.items()))
    with contextlib.suppress(InvalidValueError), simulate(path) as simulation:
        assert simulation.name == "generated"
