"""Reward profiling: what a model scores on an environment, and whether there is anything to learn."""
