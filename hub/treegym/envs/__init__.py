"""Environment packages: finding, installing and bundling them, and their options."""
