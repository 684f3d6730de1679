"""Images and hardened containers, for the docker sandbox and for the hub's docker runtime."""
