"""Hints, policy and provider selection: pure logic, no I/O."""
