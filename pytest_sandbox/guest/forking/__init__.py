"""Forks workers from the process that has collected, each into a sandbox of its own.

That process is the *template*. It runs no test, and each fork takes four steps:

1. The template forks into new user, pid, network and IPC namespaces (`namespaces`).
2. The host builds a sandbox with its own files around those, and starts an agent in it.
3. The agent's child sends the fork its descriptors and the mount namespace (`handover`).
4. The fork enters that namespace, and takes its files and descriptors along (`files`,
   `descriptors`). It then returns into pytest's test loop (`template`).

The template and its forks have no privilege outside the namespaces that they created.
"""
