"""A run's tasks, and reading them from users' files."""
