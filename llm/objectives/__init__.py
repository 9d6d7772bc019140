"""Losses. Each returns sums; the training step divides once, after accumulation."""
