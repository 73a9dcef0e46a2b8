"""Drives a program through a pseudo-terminal."""

import contextlib
import os
import select
import subprocess
import sys
import termios

TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, command, cwd, env=None):
        self.output = ""
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (30, 100))
        command = [sys.executable, "-c", TAKE_TERMINAL, *command]
        self._process = subprocess.Popen(command, cwd=cwd, env=env, stdin=slave)
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._master)

    def send_input(self, text):
        os.write(self._master, text.encode())

    def expect_output(self, phrase):
        __tracebackhide__ = True
        while phrase not in self.output:
            assert self._read_output(), f"{phrase!r} never came after:\n{self.output}"
        self.output = self.output.partition(phrase)[2]

    def wait(self):
        while self._read_output():
            pass
        return self._process.wait(60)

    def _read_output(self):
        data = b""
        if select.select([self._master], [], [], 120)[0]:
            with contextlib.suppress(OSError):
                data = os.read(self._master, 65536)
        self.output += data.decode(errors="replace")
        return data
