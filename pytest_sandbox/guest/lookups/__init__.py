"""Records failed lookups in the worker's Python code. The host decides which are denials."""
