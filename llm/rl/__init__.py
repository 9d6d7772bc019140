"""Reinforcement learning as a source of batches: rollouts, their rewards and advantages."""
