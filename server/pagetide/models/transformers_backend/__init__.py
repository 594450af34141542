"""Serves a model by running transformers' own forward pass, with Pagetide's layers inside it.

`skeleton` builds the model without weights, and `tracing` runs it on stubs. From those traces, `analysis`
decides whether it can be served, and `patterns` finds the modules that fused kernels can replace. `model`
then loads the weights into the replacements. Only `allowlist` can be imported without transformers.
"""
