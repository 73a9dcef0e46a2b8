"""The ways to use a sandbox from pytest: a whole run, marked tests, and the plan."""
