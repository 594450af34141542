"""Executors run the scheduler's output on one worker for each tensor-parallel rank."""
