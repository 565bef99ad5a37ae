"""The controller's side of a cluster."""
