"""Uploads the project and its dependencies to a sandbox that shares no disk with the host."""

import functools
import sys
from typing import NamedTuple

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.workspace.dependencies.cache_key import compute_dependency_key
from pytest_sandbox.workspace.request import Request
from pytest_sandbox.workspace.upload.digests import compute_key, with_digests
from pytest_sandbox.workspace.upload.layout import Layout
from pytest_sandbox.workspace.upload.remote import Remote, Spawn

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Provisioned(NamedTuple):
    """The result of `provision`: the interpreter and variables with which to run tests."""

    #: The value for `Sandbox.python`.
    python: str
    #: Variables for every later process, in addition to the request's. Includes PATH.
    env: dict[str, str]


def provision(
    spawn: Spawn,
    request: Request,
    *,
    store: str,
    root: str,
    cloud: bool,
    python: str = "python3",
    path: str = SYSTEM_PATH,
    timeout: float | None = None,
    is_single_run: bool = False,
    address: str | None = None,
    defers_packages: bool = False,
) -> Provisioned:
    """Make `root` an exact copy of the project, and install what `store` does not have yet.

    `store` is a sandbox directory that may outlive the run and serves one run at a time. Changes
    that an earlier run made to its uploaded files are reverted; the provider must clear HOME, the
    temp directory and leftover processes. `python` and `path` are the image's interpreter and PATH.
    `timeout` limits the whole call. With nothing to upload, it takes one round trip after `spawn`.

    The venv is cached on the host for other sandboxes if the run has several, or if `is_single_run`
    says that `store` is discarded. Sandboxes fetch it from each other if each has a reachable
    `address`.

    With `defers_packages`, the packages that only this plugin's extras require are uploaded when
    they are imported. The caller must then run an `ImportServer` for the venv in `store`.

    Raises Unavailable, with the reason and the fix, if the sandbox cannot be prepared.
    """
    refuse_outside_writes(request)
    venv = f"{store}/venv"
    layout = Layout(request, root, cloud=cloud, sources=f"{store}/sources", venv=venv)
    blobs, key = f"{store}/files", compute_dependency_key(layout)
    entries = with_digests(layout.list_entries(), request.project.root)
    roots = [entry.path for entry in layout.select_roots(entries)]
    with Remote(spawn, python, request.progress, compress=cloud, timeout=timeout) as remote:
        remote.queue_step("is_venv_current", venv, key)
        remote.queue_step("reset_paths", store, roots)
        finish_copy = remote.queue_copy(entries, blobs)
        is_current = remote.read_result()
        remote.read_result()
        finish_copy()
        if not is_current and request.policy.setup:  # setup may change files outside the venv
            _install_lazily(remote, layout, venv, key)
            # give the first run the same files as later runs
            remote.call_step("reset_paths", store, roots)
            remote.copy_entries(entries, blobs)
        elif not is_current:
            from pytest_sandbox.workspace.dependencies.shared import SharedEnvironment

            policy, image = request.policy, remote.call_step("describe_image")
            settings = policy.install, policy.requirements, defers_packages
            slot = compute_key(sys.prefix, root, venv, image, *settings)
            SharedEnvironment(spawn, python, venv, request, slot=slot, key=key).restore_or_install(
                functools.partial(_install_lazily, remote, layout, venv, key, defers_packages),
                keep=is_single_run or request.workers > 1,
                address=address,
            )
            remote.call_step("mark_as_current", venv, key)
    return activate_venv(venv, layout, path)


def _install_lazily(
    remote: Remote, layout: Layout, venv: str, key: str, defers_packages: bool = False
) -> None:
    from pytest_sandbox.workspace.dependencies.install import install_dependencies

    install_dependencies(remote, layout, venv, key, defers_packages=defers_packages)


def activate_venv(venv: str, layout: Layout, path: str) -> Provisioned:
    env = {"PATH": f"{venv}/bin:{path}", "VIRTUAL_ENV": venv, **layout.env}
    return Provisioned(f"{venv}/bin/python", env)


def refuse_outside_writes(request: Request) -> None:
    """Raise Unavailable if a `write` path is outside the project. Call it in `Provider.check`."""
    if paths := Layout(request, "/").outside_writes:
        raise Unavailable(
            f"changes to {paths[0]} cannot come back, because it is outside the project",
            "write inside the project, or use the native provider",
        )
