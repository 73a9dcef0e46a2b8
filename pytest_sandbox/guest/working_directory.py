"""Reads the working directory for code that runs on each file call of a test."""

from posix import getcwd, readlink  # tests and pyfakefs patch `os`


def read_working_directory() -> str:
    """Return the working directory. On Linux, raise OSError if it is longer than PATH_MAX.

    Beyond that length, `getcwd` lists every ancestor, and Python repeats it for each KiB.
    """
    try:
        return readlink("/proc/self/cwd")
    except (FileNotFoundError, PermissionError):
        return getcwd()
