"""Looks inside a model. Nothing here is on the path of training or generation."""
