"""One controller for each custom resource."""
