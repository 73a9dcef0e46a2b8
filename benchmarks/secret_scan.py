"""Measures the CPU time of the secret scan, with a cold and a warm cache."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from pytest_sandbox.workspace.secrets.scan import find_hidden_paths

ROW = b"1234,5.678,Some Name,SOMEWHERE\n"
#: The file count, file size, content, whether git tracks the files, and any parent directory.
TREES = {
    "50 files": (50, 2000, ROW, True),
    "20,000 files, tracked": (20_000, 2000, ROW, True),
    "20,000 files, untracked": (20_000, 2000, ROW, False),
    "20,000 files in node_modules": (20_000, 2000, ROW, False, "node_modules"),
    "400 MB of text, untracked": (40, 10**7, ROW, False),
    "400 MB of binary data, untracked": (40, 10**7, bytes(range(256)), False),
}


def get_cpu_time():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def time_scan(root):
    started = get_cpu_time()
    find_hidden_paths(str(root), in_git=True)
    return get_cpu_time() - started


def measure_tree(directory, count, size, filler, is_tracked, parent=""):
    root, cache = directory / "project", directory / "cache"
    os.environ["XDG_CACHE_HOME"] = str(cache)
    for number in range(count):
        path = root / parent / f"data{number // 100}/file{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(filler * (size // len(filler)))
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    if is_tracked:
        subprocess.run(["git", "add", "."], cwd=root, check=True)
    time.sleep(2)  # results for recently written files are not cached
    rounds = []
    for _ in range(5):
        shutil.rmtree(cache, ignore_errors=True)
        rounds.append((time_scan(root), time_scan(root)))
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def main():
    for name, tree in TREES.items():
        with tempfile.TemporaryDirectory() as directory:
            cold, warm = measure_tree(Path(directory).resolve(), *tree)
        print(f"{name:34} cold {cold:.3f} s, warm {warm:.3f} s", flush=True)


if __name__ == "__main__":
    main()
