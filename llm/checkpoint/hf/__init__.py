"""Hugging Face checkpoints, in both directions. Family names appear only in `families`."""
