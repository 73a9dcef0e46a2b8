"""Providers start a sandbox, spawn processes in it and stop it. They know nothing of pytest."""
