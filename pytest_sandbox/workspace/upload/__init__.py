"""Sends files to a sandbox that shares no disk with the host."""
