"""Runs whose server evolves between tasks: lineages, checkpoints, generations and held-out tasks."""
