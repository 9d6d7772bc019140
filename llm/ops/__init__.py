"""Pure array functions. Dimension letters are explained in `llm.sharding`."""
