"""Reads the clone that an image is built from: its commit, its edits and its files."""
