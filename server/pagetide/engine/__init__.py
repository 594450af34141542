"""Token ids in, token ids out: the scheduler, the KV cache manager, and the loop that drives an executor."""
