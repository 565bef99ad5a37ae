"""From the lines of a task file to rows, and from the names and values in a row to a task."""
