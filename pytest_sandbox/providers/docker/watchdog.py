"""Removes the container with a given label if the process that created it dies.

A container exits when its attached stream closes. This process covers the two remaining cases: a
container that was created but never started, and one whose stream a forked child holds open. The
parent writes a byte to stdin once the engine has answered the create call.
"""

import os
import sys
import time

_ATTEMPTS = 3
#: A busy engine may finish creating a container long after the client has exited.
_ATTEMPTS_WHILE_CREATING = 60


def main(parent: int, label: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    import contextlib
    import select
    import site

    site.main()  # deferred, since most runs never reach this point
    import docker

    engine = docker.from_env().api
    was_answered = select.select([0], [], [], 0)[0] and os.read(0, 1)
    for _ in range(_ATTEMPTS if was_answered else _ATTEMPTS_WHILE_CREATING):
        with contextlib.suppress(docker.errors.APIError):
            for container in engine.containers(all=True, filters={"label": label}):
                engine.remove_container(container["Id"], v=True, force=True)
                # A container is named after the cached copy that it uses. Its changes were not
                # reverted.
                for mount in container["Mounts"]:
                    if f"/{mount.get('Name')}" in container["Names"]:
                        engine.remove_volume(mount["Name"])
                return
        time.sleep(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
