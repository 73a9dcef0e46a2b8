"""Classifies a sandbox's failed lookups as denials, and determines their effect on the run."""
