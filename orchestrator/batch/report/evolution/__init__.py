"""What a report shows of the generations of an evolve run."""
