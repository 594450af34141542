"""Quantized linear layers and experts. `registry.py` selects a model's `LinearMethod`."""
