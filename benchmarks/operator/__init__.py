"""Benchmarks the operator on the test cluster: `make bench-operator`."""
