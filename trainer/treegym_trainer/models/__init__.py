"""Finding, loading and placing a model, and what it supports."""
