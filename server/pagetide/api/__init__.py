"""`pagetide serve`: the HTTP API process. The engine runs in a child process."""
