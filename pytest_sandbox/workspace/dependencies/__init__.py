"""Installs the host's packages into a sandbox that has its own Python."""
