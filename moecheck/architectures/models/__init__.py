"""One file a model. Its SPECS has, for each model_type, a function from the config to the spec."""
