"""Speculative decoding: a proposer drafts tokens, and the next step verifies them in the ordinary batch.

There is no rejection sampler. Draft and target sample with the same Gumbel noise, so verification is an exact
match (`verify_draft_tokens` in worker/sampler.py), and the last sampled token is the bonus token.
"""
