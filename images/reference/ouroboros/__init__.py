"""The modules that a runner's probe imports to inspect an Ouroboros checkout."""
