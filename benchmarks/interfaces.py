"""Times each command, the plan, the reports and the `sandbox` fixture, on small and large inputs.

python benchmarks/interfaces.py [--rounds N] [--directory DIR]
"""

import subprocess

from bench import NATIVE, create_bench

FIXTURE = """
import os, time

def timed(name, action, times):
    began = time.perf_counter()
    for _ in range(times):
        action()
    print(f"  {name:24} {(time.perf_counter() - began) / times:7.3f} s")

def test_it(sandbox):
    big = os.urandom(100 << 20)
    timed("run", lambda: sandbox.run(["true"]), 50)
    timed("run, 100 MB of output", lambda: sandbox.run("head -c 100M /dev/zero", text=False), 2)
    timed("write", lambda: sandbox.write("small", "text"), 50)
    timed("read", lambda: sandbox.read("small"), 50)
    timed("write, 100 MB", lambda: sandbox.write("/tmp/big", big), 2)
    timed("read, 100 MB", lambda: sandbox.read("/tmp/big", text=False), 2)
    timed("grep", lambda: sandbox.grep("text", "small"), 20)
    timed("grep, 20,000 files", lambda: sandbox.grep("text"), 2)
"""


def main():
    with create_bench(__doc__) as (bench, _):
        program = bench.with_plugin[0].with_name("pytest-sandbox")
        files = {f"data{n // 100}/file{n}.txt": "x" for n in range(20_000)}
        small, large = (
            bench.create_project(1),
            bench.create_project(0, files={**files, "test_it.py": FIXTURE}),
        )
        lines = (
            "detect",
            "select",
            "doctor",
            "ls --json",
            "matrix",
            "record it -o -",
            "run -- true",
        )
        commands = {"python": [program.with_name("python"), "-c", "pass"]}
        commands |= {line: [program, *line.split()] for line in lines}
        bench.compare_commands("Commands", small, commands)
        bench.compare_commands("With 20,000 files", large, {"run -- true": commands["run -- true"]})
        print("\nThe sandbox fixture, for each call", flush=True)
        quiet = ["-s", "--no-summary", "test_it.py"]
        subprocess.run([*bench.with_plugin, *quiet], cwd=large, env=bench.env, check=True)
        for count in (50, 10_000):
            project, record = bench.create_project(count), bench.directory / f"record{count}.json"
            run = [*bench.with_plugin, NATIVE]
            commands = {"--collect-only": [*bench.plain, "--co"], "plan": [*run, "--sandbox-plan"]}
            bench.compare_commands(f"The plan of {count} tests", project, commands, 3)
            reports = [
                f"--sandbox-report={record.with_suffix(suffix)}"
                for suffix in (".json", ".md", ".html")
            ]
            commands = {"no report": run, "three reports": [*run, *reports]}
            commands["matrix --merge"] = [program, "matrix", "--merge", record]
            bench.compare_commands(f"Reports of {count} tests", project, commands, 3)


if __name__ == "__main__":
    main()
