"""A running server: its routes, what its answers mean, and what it spends."""
