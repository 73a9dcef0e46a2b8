"""Packs modules of this package into one script, for an interpreter that has nothing installed."""

import re
from pathlib import Path

_PACKAGE_IMPORT = re.compile(rb"^from (pytest_sandbox\.[\w.]+) import ", re.MULTILINE)


def bundle_module(entry_module: str) -> bytes:
    """Return a script that calls `main()` of `entry_module`, a name such as "kernel.linux".

    It includes each module that is reached by a top-level `from pytest_sandbox.MODULE import`.
    """
    statements: dict[str, str] = {}

    def add_module(name: str) -> None:
        source = Path(__file__).parents[2].joinpath(name.replace(".", "/") + ".py").read_bytes()
        for dependency in map(bytes.decode, _PACKAGE_IMPORT.findall(source)):
            if dependency not in statements:
                add_module(dependency)
        statements[name] = f"m = sys.modules[{name!r}] = type(sys)({name!r})\n"
        statements[name] += f"exec({source!r}, vars(m))"

    add_module(f"pytest_sandbox.{entry_module}")
    return "\n".join(["import sys", *statements.values(), "m.main()"]).encode()
