"""Tracks the files and processes that tests leave behind, to report them and to remove them.

It runs in the agent, where it outlives a crash and no test can patch it. A worker uses `client`.
"""
