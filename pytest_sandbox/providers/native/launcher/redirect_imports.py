"""Runs as `sitecustomize`, and redirects editable installs to the project copy.

Every Python on PATH runs this module, so it must support old versions.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def redirect_to_copy(original: str, copy: str) -> None:
    def remap_path(path: str) -> str:
        real = os.path.realpath(path)
        if not f"{real}/".startswith(f"{original}/"):
            return path
        return os.path.realpath(copy + real[len(original) :])

    here = os.path.dirname(__file__)
    sys.path[:] = [remap_path(entry) for entry in sys.path if entry != here]
    # The finders of setuptools, and of the `editables` package that other backends use.
    tables = [
        getattr(module, "MAPPING", {})
        for name, module in sys.modules.items()
        if "__editable__" in name
    ]
    tables += [getattr(finder, "_redirections", {}) for finder in sys.meta_path]
    for table in tables:
        table.update({name: remap_path(path) for name, path in table.items()})

    def redirect_finder(finder: "Any") -> None:
        """Make `finder` build in the copy, and load from there whichever file it finds."""
        for name, value in list(vars(finder).items()):
            if isinstance(value, str) and os.path.isabs(value):
                setattr(finder, name, remap_path(value))
        find_original_spec = finder.find_spec

        def find_spec(*arguments: object, **keywords: object) -> object:
            spec = find_original_spec(*arguments, **keywords)
            if spec and spec.has_location:
                spec.origin = remap_path(spec.origin)
                if hasattr(spec.loader, "path"):
                    spec.loader.path = spec.origin
            if spec and isinstance(spec.submodule_search_locations, list):
                spec.submodule_search_locations = list(
                    map(remap_path, spec.submodule_search_locations)
                )
            return spec

        finder.find_spec = find_spec

    # Such as those of meson-python and scikit-build-core, which keep their paths in an instance.
    for finder in sys.meta_path:
        if "editable" in type(finder).__module__ and hasattr(finder, "__dict__"):
            redirect_finder(finder)


def redirect_home(home: str) -> None:
    """Make `pwd` report `home`, since Python and setuptools fall back to it without HOME."""
    import pwd

    class UserLookup:
        """A callable object, so that, like the built-in, it does not bind as a method."""

        def __init__(self, name: str) -> None:
            self.__name__ = name
            self._look_up = getattr(pwd, name)

        def __call__(self, key: object) -> object:
            user = self._look_up(key)
            is_current = user.pw_uid == os.geteuid()
            return pwd.struct_passwd((*user[:5], home, user.pw_shell)) if is_current else user

    for name in ("getpwuid", "getpwnam"):
        setattr(pwd, name, UserLookup(name))


def run_next_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the module that this one shadows
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
