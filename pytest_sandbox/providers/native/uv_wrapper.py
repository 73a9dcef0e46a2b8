"""Makes `uv run` work where the project's copy has another path than the project.

uv compares that path, and the ctime of pyproject.toml, with those of the editable install. In the
copy it would therefore reinstall the project, into a read-only virtual environment. A wrapper
script has it check the original instead. The command still runs in the copy, and imports from it.
"""

import os

from pytest_sandbox.paths import is_within
from pytest_sandbox.workspace import interpreter
from pytest_sandbox.workspace.pathmap import PathMap

_SCRIPT = """#!/bin/sh
find_original_project() {{
    [ -z "$UV_PROJECT$UV_PROJECT_ENVIRONMENT$UV_WORKING_DIR" ] || return
    subcommand=
    for argument; do
        case $argument in
            --project | --project=* | --directory | --directory=* | --no-project) return ;;
            -*) ;;
            *) subcommand=${{subcommand:-$argument}} ;;
        esac
    done
    [ "$subcommand" = run ] || return
    directory=$(pwd -P)
    while [ -n "$directory" ] && [ ! -f "$directory/pyproject.toml" ]; do
        directory=${{directory%/*}}
    done
    case $directory in {copies})
        original=${{directory#{prefix}}}
        cmp -s "$directory/pyproject.toml" "$original/pyproject.toml" || original=
    esac
}}
original=
find_original_project "$@"
exec {uv} ${{original:+--project "$original"}} "$@"
"""


def install_uv_wrapper(search_path: str, wrapper_directory: str, paths: PathMap) -> str:
    """Create the wrapper if it is needed, and return `search_path` with it in front of uv."""
    directories = search_path.split(os.pathsep)
    uv_directory = next(
        (path for path in filter(os.path.isabs, directories) if os.access(f"{path}/uv", os.X_OK)),
        None,
    )
    if not uv_directory:
        return search_path
    projects = map(os.path.realpath, interpreter.find_editable_projects())
    copies = [paths.to_sandbox(path) for path in projects if is_within(path, paths.host_root)]
    if not copies:
        return search_path
    from shlex import quote

    # The root of a workspace need not be installed itself.
    patterns = " | ".join(map(quote, {*copies, paths.sandbox_root}))
    script = _SCRIPT.format(
        copies=patterns, prefix=quote(paths.root_prefix), uv=quote(f"{uv_directory}/uv")
    )
    os.mkdir(wrapper_directory)
    with open(f"{wrapper_directory}/uv", "wb") as file:
        file.write(os.fsencode(script))
        os.fchmod(file.fileno(), 0o700)
    directories.insert(directories.index(uv_directory), wrapper_directory)
    return os.pathsep.join(directories)
