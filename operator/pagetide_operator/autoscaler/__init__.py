"""Scales a pool of replicas.

`scrape` reads an `Observation` from the pods, `history` accumulates demand, `recommender` computes a replica
count from each signal, and `policy` decides. The LLMService controller applies the decision.
"""
