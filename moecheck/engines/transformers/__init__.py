"""transformers in this process. The only package that imports torch."""
