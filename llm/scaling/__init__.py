"""Scaling laws: a grid of runs, the law that fits them, and what it advises."""
