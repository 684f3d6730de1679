"""Whatever answers chat messages: local and served models, and Python functions."""
