"""pytest in the sandbox, with the plugins that connect it to the host."""
