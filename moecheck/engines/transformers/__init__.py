"""transformers in this process, or on its ranks."""
