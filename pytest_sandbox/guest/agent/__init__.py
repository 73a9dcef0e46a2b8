"""The agent: the supervisor process in a sandbox, which runs no project code."""
