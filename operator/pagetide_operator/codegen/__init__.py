"""Generates the CRD, its admission policies and its reference page."""
