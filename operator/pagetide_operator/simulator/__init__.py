"""Replays traffic through the real scaling policy and dispatcher, over a step-time model of the engine."""
