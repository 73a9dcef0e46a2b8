"""Transfers files from a sandbox to the host."""
