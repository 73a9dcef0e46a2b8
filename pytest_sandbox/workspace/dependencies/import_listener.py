"""Runs in the sandbox: requests each deferred package when its stub opens the package's FIFO.

Sent as source, so it may import only the standard library.
"""

import contextlib
import json
import os
import sys
import threading

#: In the venv, the directory of the FIFOs, and the file with the result of `probe_venv`.
FIFO_DIRECTORY, PROBE_FILE = "deferred", "deferred.json"
#: The suffix with which an `__init__.py` is uploaded. Renaming it makes the package complete.
PENDING_SUFFIX = ".pending"


def main() -> None:
    """Write a request for each imported module to stdout, and read the results from stdin."""
    venv, writers, output_lock = sys.argv[1], {}, threading.Lock()
    with open(f"{venv}/{PROBE_FILE}") as file:
        probe = json.load(file)

    def wait_for_import(module: str) -> None:
        fifo = f"{venv}/{FIFO_DIRECTORY}/{module}"
        writers[module] = os.open(fifo, os.O_WRONLY)  # blocks until a stub opens it
        os.open(fifo, os.O_RDONLY)  # so that a write succeeds even if that process has exited
        with output_lock:
            print(json.dumps([module, probe]), flush=True)

    for module in os.listdir(f"{venv}/{FIFO_DIRECTORY}"):
        threading.Thread(target=wait_for_import, args=[module], daemon=True).start()
    for module, is_uploaded in map(json.loads, sys.stdin.buffer):
        directory = f"{probe['site']}/{module}"
        if is_uploaded:
            with contextlib.suppress(OSError):  # the stub reports it
                os.replace(f"{directory}/__init__.py{PENDING_SUFFIX}", f"{directory}/__init__.py")
        os.write(writers[module], b".")  # never read, so that no later stub waits
        _start_compiling(directory)


def _start_compiling(directory: str) -> None:
    """Add missing bytecode in the background, since tests cannot write it to the venv."""
    import subprocess

    argv = [sys.executable, "-I", "-m", "compileall", "-qq", directory]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(argv, stdin=quiet, stdout=quiet, stderr=quiet)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process.pid, 19)
