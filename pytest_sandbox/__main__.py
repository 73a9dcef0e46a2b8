"""`python -m pytest_sandbox`, the same as the `pytest-sandbox` command."""

from pytest_sandbox.cli import main

raise SystemExit(main())
