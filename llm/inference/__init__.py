"""A loaded model, and what it can be asked."""
