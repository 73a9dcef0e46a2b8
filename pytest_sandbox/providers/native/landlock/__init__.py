"""The `landlock` mechanism: a Landlock ruleset and a seccomp supervisor, on a project copy."""
