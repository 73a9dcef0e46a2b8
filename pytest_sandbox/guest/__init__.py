"""The code that runs in a sandbox: the agent, and the worker that it supervises."""
