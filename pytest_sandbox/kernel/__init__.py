"""Linux interfaces that Python does not wrap. Imports nothing from other subpackages."""
