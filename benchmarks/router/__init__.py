"""Measures `pagetide route`: its overhead, and the benefit of prefix-aware routing."""
