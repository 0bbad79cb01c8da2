"""A night: every cell of a recipe's matrix, each in a process of its own, here or on Ray, with results in a history."""
