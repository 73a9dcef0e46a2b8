"""The `namespaces` and `bubblewrap` mechanisms, which build a root file system from mounts."""
