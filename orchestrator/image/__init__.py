"""Turns a clone into the images that a sandbox runs."""
