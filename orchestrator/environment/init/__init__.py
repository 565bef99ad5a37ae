"""Process 1 of an environment's container. It runs on the runtime's Python, with the standard library alone.

The controller imports `channel` and `relay` too.
"""
