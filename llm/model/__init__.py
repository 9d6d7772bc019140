"""The transformer, as Flax modules used as pure functions of their parameters."""
