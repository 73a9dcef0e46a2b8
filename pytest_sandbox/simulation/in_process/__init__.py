"""Simulation inside the test's own process, by patching the standard library."""
