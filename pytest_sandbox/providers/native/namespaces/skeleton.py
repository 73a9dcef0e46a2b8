"""Builds a mount plan's skeleton: the tree of its new files and its mount points."""

import os
import stat

from pytest_sandbox.providers.native.launcher.spec import (
    CHANGES,
    DIRECTORY,
    FILE,
    LINK,
    PRIVATE,
    PROJECT,
    Plan,
    Spec,
    find_parent_entry,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_NEW = (FILE, DIRECTORY, PRIVATE)


def build_tree(
    spec: Spec, root: str, prepare: "Callable[[str], None] | None" = None
) -> list[tuple[str, str]]:
    """Create every path of the plan under `root`; return the (kind, path) mounts in order.

    The subtree at the project's path becomes an overlay layer above the project. `prepare` is
    called with each private directory's path before it is populated.
    """
    mounts = []
    umask = os.umask(0o022)
    for path, (kind, data) in sorted(spec.plan.items()):
        target = root + path
        if kind == LINK:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.symlink(data, target)
        elif kind == FILE or not (kind in (*_NEW, CHANGES) or os.path.isdir(path)):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "wb") as file:
                file.write(data)
            if data.startswith(b"#!"):
                os.chmod(target, 0o755)
        else:
            os.makedirs(target, exist_ok=True)
            if kind == PRIVATE:
                if prepare:
                    prepare(path)
                os.chmod(target, int(data or b"1777", 8))
        if kind != LINK and not (
            kind in (FILE, DIRECTORY) and _is_visible_without_mount(spec.plan, path)
        ):
            mounts.append((kind, path))
    os.umask(umask)
    return mounts


def _is_visible_without_mount(plan: Plan, path: str) -> bool:
    parent = find_parent_entry(plan, path)
    return parent == "/" or plan[parent][0] in (DIRECTORY, PRIVATE, PROJECT)


def create_overlay_layers(spec: Spec, root: str, directory: str) -> list[str]:
    """Create `upper` and `work` in `directory`, and return the lower layers, topmost first.

    Whiteouts go in a lower layer, so that the upper layer holds only the sandbox's changes.
    """
    added, whiteouts = root + spec.project, f"{directory}/hidden"
    for name in ("hidden", "upper", "work"):
        os.mkdir(f"{directory}/{name}")
    for path in spec.hidden:
        target = whiteouts + path.removeprefix(spec.project)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target, stat.S_IFCHR, 0)
    for layer in (added, whiteouts, f"{directory}/upper"):
        _copy_attributes(spec.project, layer)
    return [added, whiteouts, spec.project]


def _copy_attributes(original: str, copy: str) -> None:
    """Copy mode, owner and times, which overlayfs takes from the topmost layer's directory."""
    for entry in os.scandir(copy):
        if entry.is_dir(follow_symlinks=False):
            _copy_attributes(f"{original}/{entry.name}", entry.path)
    try:
        status = os.stat(original)
        os.chmod(copy, status.st_mode | stat.S_IRUSR | stat.S_IXUSR)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chown(copy, status.st_uid, status.st_gid)
    except OSError:  # an added mount point, or an owner that only root may set
        pass
