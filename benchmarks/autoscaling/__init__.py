"""Produces the result in docs/autoscaling.md."""
