"""The built-in sampler: continuous batching over a prefix cache, in this process."""
