"""Measures a loaded model."""
