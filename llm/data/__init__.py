"""From files to batches: readers, tokenizers, the token store and packing."""
