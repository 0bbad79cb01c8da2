"""The scan of a checkpoint: its stored tensors alone, one matrix at a time, with no engine."""
