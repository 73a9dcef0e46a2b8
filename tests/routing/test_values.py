from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_sandbox import options
from pytest_sandbox.errors import InvalidValueError
from pytest_sandbox.routing import values
from pytest_sandbox.routing.grants import find_missing_grants, parse_grants
from pytest_sandbox.routing.ini import clean_value
from pytest_sandbox.routing.routes import Router
from pytest_sandbox.routing.settings import MARKER_ARGUMENTS, Settings
from pytest_sandbox.routing.traits import BUILT_IN


def make_settings(flags=(), ini=()):
    return Settings(dict(flags), dict(ini), providers=BUILT_IN, rootdir="/root/dir", cwd="/cwd")


@pytest.mark.parametrize(
    ("parse", "forms", "expected"),
    [
        (
            values.parse_minutes,
            [90, "90", "1.5h", " 1H 30min\r\n", "5400 s", timedelta(hours=1.5)],
            90,
        ),
        (values.parse_seconds, [300, "300", "5m", "5 Minutes"], 300),
        (values.parse_size, ["512M", "512mb", " 512 MiB", "0.5G", 512 << 20], 512 << 20),
        (values.parse_network, [True, "on", "YES", 1], True),
        (values.parse_ports, ["80, 443", [443, "80"], "443\r\n80", {80, 443}], (80, 443)),
        (values.parse_lines, ["a b\r\n c,d ", ["a b", Path("c,d")]], ("a b", "c,d")),
        (values.parse_globs, ["*.a, *.b", "*.a *.b", ["*.a", "*.b"]], ("*.a", "*.b")),
        (values.parse_variables, ["A, B_*", ["A", "B_*"], "A\nB_*"], (("A", None), ("B_*", None))),
        (values.parse_variables, ["A=1, 2", "A = 1, 2", {"A": "1, 2"}], (("A", "1, 2"),)),
        (
            values.parse_images,
            ["e2b = b\nDocker=a", {"docker": "a", "e2b": "b"}],
            (("docker", "a"), ("e2b", "b")),
        ),
    ],
)
def test_equivalent_forms_parse_to_one_value(parse, forms, expected):
    assert [parse(form) for form in forms] == [expected] * len(forms)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("duration", value)
            for value in ("soon", -1, "1h30", float("nan"), "1e999", 10**400, [5])
        ),
        *(("memory", value) for value in (512, "lots", "-1G", "1X")),
        *(("host_ports", value) for value in (0, 70000, "http")),
        *(("artifacts", value) for value in ("/etc/*", "../*", 1.5)),
        *(("env", value) for value in ({"A": []}, "=x", "A\0", True, "A # B", "$A", "'A'", "[AB]")),
        *(("write", value) for value in ("a, b", "a,b", "/ b")),
        ("timeout", 0),
        *(("provider", value) for value in ("all", "native,docker", "")),
        ("image", {"dokcer": "x"}),
        ("network", "maybe"),
    ],
)
def test_a_bad_value_is_named_with_its_source(name, value):
    with pytest.raises(InvalidValueError, match=f"^test_it: sandbox marker argument {name}="):
        make_settings().get_requirements({name: value}, "test_it")


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.timedeltas(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(MARKER_ARGUMENTS), ANYTHING, max_size=2))
def test_any_marker_is_understood_or_refused(marker):
    try:
        requirements = make_settings().get_requirements(marker, "test_it")
    except InvalidValueError as error:
        assert str(error).startswith("test_it: ")
    else:
        assert isinstance(hash(requirements.policy), int)


def test_every_option_has_a_parser():
    for option in options.ALL:
        with pytest.raises(InvalidValueError, match=option.flag):
            make_settings({option.name: {"": None}})


def test_precedence_and_relative_paths():
    merged = make_settings(
        {"timeout": "20", "read": ["a"]}, {"timeout": "10", "write": "b", "gpu": "yes"}
    )
    assert merged.get_requirements({}, "").timeout == 20
    requirements = merged.get_requirements({"timeout": 30, "gpu": False}, "")
    assert (requirements.timeout, requirements.policy.gpu) == (30, False)
    assert (requirements.policy.read, requirements.policy.write) == (("/cwd/a",), ("/root/dir/b",))
    assert merged.get_requirements({"timeout": None}, "").timeout is None


def list_candidates(marker, flags=(), ini=(), environ=()):
    merged = make_settings(flags, ini)
    routes = Router(merged, BUILT_IN, dict(environ)).build_routes(
        merged.get_requirements(marker, "test_it")
    )
    return [[name for name, refusal in route.chain if not refusal] for route in routes]


def test_a_cloud_is_offered_only_when_asked_for():
    local, clouds = ["native", "docker"], ["e2b", "daytona", "cubesandbox"]
    assert list_candidates({}) == list_candidates({}, {"provider": "auto"}) == [local]
    assert list_candidates({"network": True}) == [["docker", "native"]]
    assert list_candidates({"auto": True}) == list_candidates({"duration": 45}) == [clouds + local]
    assert list_candidates({"auto": True, "duration": 1}) == [local + clouds]
    assert list_candidates({}, environ={"ENABLE_SANDBOX": "1"})[0][2] == "daytona"
    assert list_candidates({"provider": "e2b"}, environ={"ENABLE_SANDBOX": "false"}) == [[]]


def test_pins_and_named_providers():
    assert list_candidates({"provider": "docker", "auto": True, "duration": 1})[0][:2] == [
        "docker",
        "native",
    ]
    assert list_candidates({"auto": True}, {"provider": "native,e2b"}) == [["native"], ["e2b"]]
    assert list_candidates({"provider": "docker"}, {"provider": "native,e2b"}) == [["docker"]]
    assert list_candidates({"auto": False}, ini={"default_provider": "docker"}) == [["docker"]]
    assert list_candidates({}, {"provider": "auto"}, {"provider": "e2b"}) == [["native", "docker"]]
    with pytest.raises(InvalidValueError, match="auto=False needs a provider"):
        list_candidates({"auto": False})


def test_zero_duration_is_quick():
    assert list_candidates({"auto": True, "duration": 0})[0][0] == "native"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A B  # never C", "A B"),
        ("A ; never C\n# nor D\nB # it's 'fine'", "A \n\nB"),
        ("\"A\", 'B'", "A, B"),
        ('COLOUR=#fff\nTITLE="a # b"', "COLOUR=#fff\nTITLE=a # b"),
        ("it's Ann's", "it's Ann's"),
        ('["A", "B"]  # a list', ["A", "B"]),
        ("{'A': 'x # y'}", {"A": "x # y"}),
        ("[AB]_*", "[AB]_*"),
    ],
)
def test_comments_quotes_and_tables_in_an_ini_value(text, expected):
    assert clean_value(text, is_toml=False) == expected


def test_a_toml_string_keeps_its_hash_sign():
    assert clean_value("data #1", is_toml=True) == "data #1"


def test_an_image_is_required_unless_from_ini_or_provider_is_named():
    assert list_candidates({"image": "x"}) == list_candidates({}, {"image": ["x"]}) == [["docker"]]
    assert list_candidates({}, ini={"image": "x"}) == [["native", "docker"]]
    assert list_candidates({"image": "x"}, {"provider": "native"}) == [["native"]]


@pytest.mark.parametrize(
    ("marker", "grants", "missing"),
    [
        ({"env": ["A", "B"]}, "env", []),
        ({"env": ["DB_URL", "DB_*", "KEY"]}, "ENV:DB_*", ["env:KEY"]),
        ({"env": "DB*"}, "env:DB?", ["env:DB*"]),
        ({"read": ["data/a", "data/../b"]}, "read:data", ["read:b"]),
        ({"write": "data"}, "read host", ["write:data"]),
        ({"provider": "host", "host_ports": [1, 2]}, "host, host-ports:1", ["host_ports:2"]),
    ],
)
def test_grants(marker, grants, missing):
    parsed = make_settings().parse_marker(marker, "")
    assert find_missing_grants(parsed, {}, parse_grants(grants), "/root/dir") == missing
