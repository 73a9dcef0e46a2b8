"""The host side of a native sandbox's network."""
