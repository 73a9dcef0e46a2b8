"""Maps the user and group ids of a new user namespace."""

import os
from contextlib import suppress


def map_ids(pid: int) -> None:
    """Write identity uid and gid maps for `pid`. Root maps all ids, to keep its file access."""

    def write(name: str, text: str) -> None:
        with open(f"/proc/{pid}/{name}", "wb", buffering=0) as file:
            file.write(text.encode())

    for name, current_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        if os.geteuid() == 0:
            with (
                suppress(PermissionError),
                open(f"/proc/self/{name}", encoding="ascii") as current_map,
            ):
                ranges = map(str.split, current_map)
                write(name, "".join(f"{first} {first} {count}\n" for first, _, count in ranges))
                continue
        if name == "gid_map":
            write("setgroups", "deny")
        write(name, f"{current_id} {current_id} 1")
