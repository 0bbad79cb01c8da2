"""Making a run the baseline, or widening a baseline's noise with it."""
