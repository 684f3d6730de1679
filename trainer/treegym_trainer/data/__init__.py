"""A step's tasks and their episodes, or demonstrations for a warm start."""
