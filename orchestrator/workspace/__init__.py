"""Copies a caller's folder into a sandbox, and brings its changes back."""
