"""A debugger's prompt works from inside a sandbox, on a real pseudo-terminal."""

import pytest

from tests.terminal import Terminal

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.mark.parametrize(
    ("statement", "flags", "status"),
    [("breakpoint()", [], 0), ("assert 0", ["--pdb"], 1), ("pass", ["--trace"], 0)],
)
def test_prompt(project, statement, flags, status):
    project.write(test_it=f"import os\ndef test_it():\n    {statement}\n    pass\n")
    with Terminal(project.build_command(*flags), project.path, project.env) as terminal:
        terminal.expect_output("(Pdb) ")
        terminal.send_input("p os.environ['PYTEST_SANDBOX'].upper()\n")
        terminal.expect_output(project.provider.upper())
        terminal.send_input("c\n")
        terminal.expect_output("1 failed" if status else "1 passed")
        assert terminal.wait() == status


def test_quitting_ends_the_run(project):
    project.write(test_it="def test_a(): assert 0\ndef test_b(): ...")
    with Terminal(project.build_command("--pdb"), project.path, project.env) as terminal:
        terminal.expect_output("(Pdb) ")
        terminal.send_input("q\n")
        terminal.expect_output("Quitting debugger")
        assert terminal.wait() == 2


def test_a_terminal_outside_is_one_inside(project):
    project.write(test_it="import os\ndef test_it(): assert os.get_terminal_size(1) == (100, 30)")
    with Terminal(project.build_command("-s"), project.path, project.env) as terminal:
        terminal.expect_output("1 passed")
