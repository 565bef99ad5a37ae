"""A sealed container: start it, run commands in it, limit it and stop it."""
