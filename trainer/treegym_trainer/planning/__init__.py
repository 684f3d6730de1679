"""The planner: memory settings worked out from the model's shape, the context and the free memory."""
