"""Collective communication between tensor-parallel ranks."""
