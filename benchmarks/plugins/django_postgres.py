"""Runs a Django suite on a real PostgreSQL again and again, with two workers that share the server.

    python benchmarks/plugins/django_postgres.py [--runs=20] [PYTEST_FLAGS]

It needs django, pytest-django, pytest-xdist, psycopg and PostgreSQL's programs. As root, it runs
the server as `nobody`.
"""

import argparse
import contextlib
import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

SETTINGS = """
SECRET_KEY = "x"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
DATABASES = {"default": {
    "ENGINE": "django.db.backends.postgresql", "NAME": "app", "USER": "app",
    "HOST": "127.0.0.1", "PORT": %d,
}}
"""
TESTS = """
import pytest
from django.contrib.auth.models import User
from django.db import connection

@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("n", [0, pytest.param(1, marks=pytest.mark.sandbox)] * 2)
def test_has_the_table_to_itself(n, worker_id):
    User.objects.create(username="same")
    assert User.objects.count() == 1
    assert connection.settings_dict["NAME"] == f"test_app_{worker_id}"
"""


@contextlib.contextmanager
def run_postgres():
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as data, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        if user:
            shutil.chown(data, **user)

        def run(*command):
            subprocess.run(
                [*command, "-D", data], cwd=data, check=True, stdout=subprocess.DEVNULL, **user
            )

        control = Path(initdb).with_name("pg_ctl")
        run(initdb, "--username=app", "--auth=trust", "--no-sync")
        run(control, "start", "-o", f"-F -p {port} -h 127.0.0.1 -k {data}")
        try:
            yield port
        finally:
            run(control, "stop", "--mode=immediate")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=20)
    options, flags = parser.parse_known_args()
    with run_postgres() as port, tempfile.TemporaryDirectory() as project:
        Path(project, "pytest.ini").write_text("[pytest]\nDJANGO_SETTINGS_MODULE = settings\n")
        Path(project, "settings.py").write_text(SETTINGS % port)
        for number in range(4):
            Path(project, f"test_{number}.py").write_text(TESTS)
        command = [sys.executable, "-m", "pytest", "-q", "-n2", f"--sandbox-host-ports={port}"]
        for number in range(options.runs):
            result = subprocess.run(
                [*command, *(flags or ["--sandbox-provider=native"])],
                cwd=project, capture_output=True, text=True, check=False,
            )  # fmt: skip
            if result.returncode or "16 passed in" not in result.stdout:
                sys.exit(f"run {number + 1} failed:\n{result.stdout}{result.stderr}")
    print(f"{options.runs} runs in a row passed")


if __name__ == "__main__":
    main()
