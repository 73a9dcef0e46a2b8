"""Walks, snapshots, mirrors and removes directory trees.

The launcher imports these modules and remote machines receive them as source, so they use only the
standard library and import little.
"""
