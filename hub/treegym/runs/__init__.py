"""The run folder, and every stored format with its version."""
