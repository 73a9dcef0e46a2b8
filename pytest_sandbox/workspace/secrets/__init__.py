"""Detects files that contain secrets, so that they can be hidden from a sandbox."""
