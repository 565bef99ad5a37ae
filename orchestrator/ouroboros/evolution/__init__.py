"""The cycles in which the server rewrites its own code."""
