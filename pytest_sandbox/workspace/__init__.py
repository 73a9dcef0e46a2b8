"""Selects the files, variables and dependencies of a sandbox, and receives its output files."""
