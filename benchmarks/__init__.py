"""Compares Pagetide with its peers and this machine's roofline. See docs/benchmarking.md."""
