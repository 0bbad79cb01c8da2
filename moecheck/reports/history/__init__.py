"""What a history of nights says: where each cell stands, since when, and what drifts."""
