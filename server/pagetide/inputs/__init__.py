"""Prompts and messages to validated token sequences, for HTTP and `LLM` alike. Imports no torch."""
