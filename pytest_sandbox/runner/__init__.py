"""The host's side of a run: it sends tests to workers in sandboxes, and replays their reports."""
