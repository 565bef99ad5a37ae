"""Checks that this machine can run a sandbox, and that a checkout works with this release."""
