"""Reads, prices and records model calls."""
