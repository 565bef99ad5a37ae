"""Benchmarks: tasks, attempts, the run folder, clusters and reports."""
