"""Saved copies of a sandbox's repo and data root."""
