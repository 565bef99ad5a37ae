"""A worker's side of a cluster."""
