"""A run's settings: their schema, and the one loader."""
