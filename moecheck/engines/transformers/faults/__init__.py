"""Faults and harmless changes made on purpose. Nothing that detects imports this package."""
