"""The trace's reference: transformers' own layers, one at a time and without their experts."""
