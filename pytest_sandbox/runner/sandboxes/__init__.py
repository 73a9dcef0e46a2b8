"""Chooses providers, and starts and stops their sandboxes. Every thread of the runner is here."""
