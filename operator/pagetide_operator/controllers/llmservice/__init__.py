"""Reconciles an LLMService."""
