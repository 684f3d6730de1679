"""Where an environment's code runs: its own virtual environment, a container, or this process."""
