"""Turns the gateway's record of model calls into a trajectory in Harbor's format, ATIF."""
