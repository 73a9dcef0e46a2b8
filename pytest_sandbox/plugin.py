"""The pytest entry point. It loads `hooks` with assertion rewriting disabled.

PYTEST_DONT_REWRITE
"""

from pytest_sandbox import remove_rewritten_bytecode, skip_assertion_rewriting

skip_assertion_rewriting()
remove_rewritten_bytecode(__file__)
pytest_plugins = ["pytest_sandbox.hooks", "pytest_sandbox.simulation.fixtures"]
