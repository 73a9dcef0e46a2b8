"""The launcher: a process that builds one sandbox and then spawns processes in it.

It is a new interpreter without site packages, or a fork of the fork server. Its start-up delays
every run, so keep its imports to a minimum.
"""
