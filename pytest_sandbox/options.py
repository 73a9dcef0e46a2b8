"""The one declaration of every marker argument, flag and ini key.

Every pytest run imports this, so it holds data only. `routing.values` parses the values.
"""

from typing import Any

SWITCH = ""
#: The name of the plugin that is registered only in a worker.
WORKER_PLUGIN = "sandbox-worker"
#: The name of the plugin that runs a whole run or the marked tests.
RUNNER = "sandbox-runner"
ARTIFACTS_DIRECTORY = ".sandbox-artifacts"


class Option:
    """One setting, as a marker argument, a flag and an ini key."""

    def __init__(self, name: str, metavar: str, help: str, *, repeatable: bool = False) -> None:
        self.name = name
        self.metavar = metavar
        self.help = help
        self.repeatable = repeatable
        self.dest = f"sandbox_{name}"
        self.flag = "--" + self.dest.replace("_", "-")
        self.ini = self.dest

    def get_argparse_kwargs(self) -> dict[str, Any]:
        if self.metavar == SWITCH:
            return {"dest": self.dest, "help": self.help, "action": "store_const", "const": True}
        action = "append" if self.repeatable else "store"
        return {"dest": self.dest, "help": self.help, "action": action, "metavar": self.metavar}


#: Arguments of the marker. The flag and the ini key give their defaults for a run.
PER_TEST = (
    Option(
        "provider",
        "NAME",
        "auto, native, docker, kubernetes, e2b, daytona, cubesandbox, a list, or all",
    ),
    Option("duration", "TIME", "expected run time: minutes, or such as 90s or 2h (a hint)"),
    Option(
        "network",
        "off|on|full|HOST[:PORT]",
        "the hosts to reach, or all; full also prefers a cloud",
        repeatable=True,
    ),
    Option("gpu", SWITCH, "need a GPU"),
    Option("resources", "low|medium|high", "the machine size that the tests need"),
    Option("cost_sensitive", SWITCH, "prefer free providers"),
    Option("prefer", "cost|speed|security", "outranks the other hints"),
    Option("image", "[PROVIDER=]NAME", "Docker image or cloud template", repeatable=True),
    Option("env", "NAME[=VALUE]", "variables to pass in; globs work", repeatable=True),
    Option("host_ports", "PORT", "ports of the host's loopback to let through", repeatable=True),
    Option("read", "PATH", "a host path or hidden project file to expose", repeatable=True),
    Option("write", "PATH", "a path whose changes persist", repeatable=True),
    Option(
        "hide",
        "KIND:NAME",
        "what is blocked on purpose, such as env:AWS_*",
        repeatable=True,
    ),
    Option("fail_on", "KIND", "side effects that fail a test, or all", repeatable=True),
    Option("artifacts", "GLOB", "files to copy to .sandbox-artifacts/", repeatable=True),
    Option("timeout", "TIME", "limit for each test: seconds, or such as 5m"),
    Option("memory", "SIZE", "limit for the sandbox, such as 512M"),
    Option("scope", "session|module|function", "how long a sandbox is shared"),
    Option("simulate", "PROFILE", "simulate this provider in the sandbox", repeatable=True),
    Option("files", "PATH[=TEXT]", "with simulate: add this file, or hide it", repeatable=True),
    Option("dirs", "PATH", "with simulate: add this directory", repeatable=True),
    Option("user", "NAME", "with simulate: the account's name"),
    Option("hostname", "NAME", "with simulate: the machine's name"),
    Option("modules", "NAME", "with simulate: stub this Python module", repeatable=True),
    Option("metadata", "timeout|refused|error", "with simulate: break the metadata service"),
)
#: Options for installing packages on image-based providers.
DEPENDENCIES = (
    Option("install", "auto|none", "mirror this environment's packages, or trust the image"),
    Option("requirements", "FILE", "install these instead", repeatable=True),
    Option("setup", "COMMAND", "a shell command that prepares the image instead"),
)
PER_RUN = (
    Option("default_provider", "NAME", "the provider of markers that name none"),
    Option("marked_only", SWITCH, "with --sandbox-provider, leave unmarked tests on the host"),
    Option("workers", "N|auto", "how many sandboxes run side by side"),
    Option("plan", SWITCH, "print where each test would go and why, and run nothing"),
    Option("audit", SWITCH, "list every denial, side effect and use of a permission, by test"),
    Option("bisect", SWITCH, "after the run, find the earlier tests that caused each failure"),
    Option("unavailable", "error|skip", "the outcome of a test that no provider can run"),
    Option("max_cost", "USD", "stop cloud sandboxes at this cost (default 5)"),
    Option("report", "FILE", "write the run's record as .json, .md or .html", repeatable=True),
    Option("own_pins", SWITCH, "deselect tests pinned to a provider that the run does not name"),
    Option("allow", "GRANT", "what markers may open in a whole run", repeatable=True),
    Option("host_plugins", "NAME", "plugins that are to act on the host", repeatable=True),
    Option("worker_plugins", "NAME", "plugins that are to act in the sandbox", repeatable=True),
    Option("gpu_providers", "NAME", "further providers that have a GPU", repeatable=True),
)
ALL = PER_TEST + DEPENDENCIES + PER_RUN


def get_raw_flags(namespace: object) -> dict[str, Any]:
    return {option.name: getattr(namespace, option.dest) for option in ALL}
