"""scope="module" and "function": forks of the worker, and the sandbox reset between them."""
