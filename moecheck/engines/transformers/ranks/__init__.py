"""--tp and --ep: one process a rank, each with an engine on its part of the model, and all in step."""
