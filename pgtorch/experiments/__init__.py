"""From settings to recorded runs: the table of parts, running seeds, and studies."""
