"""Model architectures over `layers`, their registry, and their checkpoints."""
