"""The building blocks of models. Each loads its own shard of the weights, and calls the backend's ops."""
