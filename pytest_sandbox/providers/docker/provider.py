"""The `docker` provider."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pytest_sandbox.errors import Unavailable
from pytest_sandbox.paths import clean_temp_directories, is_within
from pytest_sandbox.providers.docker import confinement, images, leftovers, limits
from pytest_sandbox.providers.docker.confinement import FILES, HOME, SPARE_ROOT, TEMP, VENV
from pytest_sandbox.providers.docker.container import (
    Container,
    CopyInUseError,
    await_removals,
    start_container,
)
from pytest_sandbox.providers.docker.engine import connect_engine, is_local
from pytest_sandbox.providers.docker.volumes import Volume
from pytest_sandbox.providers.protocol import Leftover, Process, Provider, Request, Sandbox
from pytest_sandbox.routing.traits import BUILT_IN
from pytest_sandbox.threads import start_future
from pytest_sandbox.workspace.provision import activate_venv
from pytest_sandbox.workspace.upload.digests import with_digests
from pytest_sandbox.workspace.upload.layout import PLUGIN_PACKAGE, Layout
from pytest_sandbox.workspace.upload.remote import Remote
from pytest_sandbox.workspace.upload.tree import UploadEntry

if TYPE_CHECKING:
    from concurrent.futures import Future

# Below these project sizes, uploading is faster than a store lookup, and leaves no volume behind.
_STORE_MIN_FILES = 300
_STORE_MIN_BYTES = 4 << 20
# Below these project sizes, copying from the store is faster than verifying a cached copy.
_CACHE_MIN_FILES = 1000
_CACHE_MIN_BYTES = 32 << 20


class DockerSandbox(Sandbox):
    """A container that holds a copy of the project."""

    def __init__(
        self,
        container: Container,
        base: images.Image,
        layout: Layout,
        writable: list[str],
        user: confinement.User,
    ) -> None:
        self._container = container
        if not layout.outside_writes:  # clean-up must never touch host directories
            self.private = tuple(directory for directory in writable if directory != layout.root)
        self.mechanism = f"container of {base.name}"
        self.root = layout.root
        self.python, env = activate_venv(VENV, layout, base.path)
        if not user.uid:  # root lacks CAP_CHOWN in the container
            env["TAR_OPTIONS"] = "--no-same-owner"
        self._env = {"HOME": HOME, "TMPDIR": TEMP, **env, **layout.request.env, **layout.env}

    def spawn(self, argv: Sequence[str], *, env: Mapping[str, str], cwd: str) -> Process:
        return self._container.spawn(argv, env={**self._env, **env}, cwd=cwd)

    def stop(self) -> None:
        self._container.stop(wait=False)


class DockerProvider(Provider):
    """The provider that starts containers through Docker's API."""

    traits = BUILT_IN["docker"]

    def check(self, request: Request) -> str:
        _reject_unsupported_policy(request)
        return f"container of {images.describe_base(connect_engine(), request)}"

    def start(self, request: Request) -> Sandbox:
        _reject_unsupported_policy(request)
        clean_temp_directories()
        engine = connect_engine()
        project, policy = request.project, request.policy
        base = images.get_base_image(engine, request)
        fits = confinement.can_mount_at(project.root, base.path)
        fits = fits and confinement.can_encode_mount_path(engine, project.root)
        root = project.root if fits else SPARE_ROOT
        layout = Layout(request, root, cloud=not is_local(engine), venv=VENV)
        user = confinement.get_container_user(engine, owns_binds=bool(layout.outside_writes))
        entries = layout.list_entries()
        in_memory = confinement.can_use_tmpfs(entries, policy)
        mounts = confinement.Mounts(
            layout.select_roots(entries),
            base.path,
            in_memory=in_memory,
            is_limited=bool(policy.memory),
        )
        if layout.outside_writes:
            mounts.add_binds(layout.outside_writes, base.path)
        is_stored, is_cached = _choose_caches(entries, layout)
        if is_cached:
            await_removals()  # an earlier sandbox of this run may still hold the copy
        store, cached = (Volume(engine, kind, project.root, user) for kind in ("files", "copy"))
        for volume, is_used in ((store, is_stored), (cached, is_cached)):
            if is_used:
                volume.ensure_exists()
            else:  # it would retain files deleted from the project
                volume.try_remove()
        image = images.prepare_image(engine, base, layout, user)
        if is_stored:
            mounts.add_store(store)

        @functools.cache
        def start_digests() -> "Future[list[UploadEntry]]":
            return start_future(with_digests, entries, project.root)

        def run_container(
            mounts: confinement.Mounts, cached_copy: Volume | None = None
        ) -> Container:
            config = {
                "Image": image.id,
                "Hostname": "sandbox",
                "WorkingDir": FILES if is_stored else "/",
                "HostConfig": confinement.build_host_config(engine, policy, mounts, user),
            }
            try:
                return start_container(
                    engine,
                    config,
                    python=image.python,
                    project=project.root,
                    request=request,
                    cached_copy=cached_copy,
                    on_starting=start_digests if is_stored else None,
                )
            except Unavailable as refusal:
                raise confinement.explain_refusal(refusal, policy) from None

        container = None
        if is_cached:
            with contextlib.suppress(CopyInUseError):
                container = run_container(mounts.with_cached_copy(cached, layout.root), cached)
                container.send_command("use_cached_copy", layout.root)
        container = container or run_container(mounts)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(container.stop)
            container.send_command("set_user", user.uid, user.gid, mounts.directories, mounts.modes)
            if mounts.binds:
                mounts.verify_binds(container.has_files)
            with Remote(container.spawn, None, request.progress) as remote:
                remote.copy_entries(
                    start_digests().result() if is_stored else entries, "." if is_stored else None
                )
            container.send_command("change_directory", "/")
            limits.verify_limits(container, image.python, policy)
            on_failure.pop_all()
        return DockerSandbox(container, base, layout, mounts.list_writable(user), user)

    def leftovers(self) -> Sequence[Leftover]:
        return leftovers.list_leftovers(connect_engine())

    def remove(self, leftover: Leftover) -> None:
        leftovers.remove_leftover(connect_engine(), leftover)


def _reject_unsupported_policy(request: Request) -> None:
    if request.policy.simulate:
        raise Unavailable("a container cannot simulate a provider", "use the native provider")
    for host in request.policy.ipv6_hosts:
        raise Unavailable(f"a container cannot reach the IPv6 address {host}", "list its name")


def _choose_caches(entries: Sequence[UploadEntry], layout: Layout) -> tuple[bool, bool]:
    """Return (use a file store, also use a cached copy), based on the project's size."""
    plugin_path = layout.map_path(PLUGIN_PACKAGE)  # included when installed from a checkout
    sizes = [
        entry.size
        for entry in entries
        if not entry.private and not entry.path.startswith(plugin_path)
    ]
    count, size = len(sizes), sum(sizes)
    # A crash would leave a revealed secret in the copy, and clean-up must not enter a bind mount.
    may_cache = not layout.outside_writes and not any(
        is_within(entry.path, layout.root) for entry in entries if entry.private
    )
    return (
        count >= _STORE_MIN_FILES or size >= _STORE_MIN_BYTES,
        may_cache and (count >= _CACHE_MIN_FILES or size >= _CACHE_MIN_BYTES),
    )
