"""Shows a run folder's attempts: in a browser, or one in a terminal."""
