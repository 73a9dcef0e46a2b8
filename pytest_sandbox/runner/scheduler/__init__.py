"""Assigns tests to workers. It consumes events and produces commands, with no I/O."""
