"""The GPU path against its targets. docs/gpu.md gives the method."""
