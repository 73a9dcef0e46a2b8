"""Prints docs/signals.md: `python -m tests.detection.signals_page > docs/signals.md`."""

from textwrap import dedent

from pytest_sandbox.detection import rules
from pytest_sandbox.detection.probes import PROBES
from pytest_sandbox.simulation import catalog, profile

NOTATION = dedent(rules.__doc__.split("\n\n")[2])
PAGE = """\
# Signals and profiles

Generated from the rules and the profiles by
`python -m tests.detection.signals_page > docs/signals.md`. The facts come from providers' source
code and documentation. None was captured from a live provider.

## Rules

One signal is enough, unless one under "Overruled by" holds. In a signal, `&` joins tests and `!`
negates one. A test is a source, which must be present, or `source=pattern`, where `*` is a
wildcard, `|` separates patterns and case is ignored. The sources:

```text
{notation}
```

{rules}

## Metadata services

Asked only with `network=True`. A reply counts when it has every field under "Proof".

{probes}

## Profiles

`each_provider` runs those that have an answer, and `each_lookalike` those that resemble something.
Each [file](../pytest_sandbox/simulation/profiles) lists its `sources` and its `inferred` facts.

{profiles}
"""


def format_code(items, separator="<br>"):
    return separator.join(f"`{item}`".replace("|", "\\|") for item in items)


def format_table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_rule_row(rule):
    signals = map(format_code, (rule.high, rule.medium, rule.unless))
    details = (format_code(keys, ", ") for keys in (rule.details, rule.identifiers))
    return [format_code([rule.name]), rule.kind, *signals, *details]


def format_probe_row(name, probe):
    proof = (
        f"{field}={start}*" if start else field for field, start in probe.required_prefixes.items()
    )
    request = [
        probe.request.address + probe.request.path,
        *map(": ".join, probe.request.headers.items()),
    ]
    token = " (with and without a session token)" if probe.token else ""
    return [
        format_code([name]),
        format_code(request) + token,
        format_code(proof),
        format_code(probe.fields, ", "),
    ]


def format_profile_row(name):
    environment = catalog.load_environment([name])
    answer = (
        f"none; resembles {environment.resembles}"
        if environment.resembles
        else environment.provider
    )
    description = profile.read_profile(f"{catalog.BUILT_IN}/{name}.toml").description
    return [format_code([name]), answer.replace("unknown", "none"), description]


def render_page():
    return PAGE.format(
        notation=NOTATION,
        rules=format_table(
            ["Name", "Kind", "High", "Medium", "Overruled by", "Details", "Identifiers"],
            map(format_rule_row, rules.RULES),
        ),
        probes=format_table(
            ["Cloud", "Request", "Proof", "Adds"], map(format_probe_row, PROBES, PROBES.values())
        ),
        profiles=format_table(
            ["Profile", "Answer", "Machine"], map(format_profile_row, catalog.list_names())
        ),
    )


if __name__ == "__main__":
    print(render_page(), end="")
