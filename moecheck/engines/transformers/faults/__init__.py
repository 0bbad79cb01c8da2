"""The catalogue's faults in a model of transformers. No detector imports them."""
