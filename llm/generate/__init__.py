"""Sampling, the compiled loops, and the queue that keeps their rows busy."""
