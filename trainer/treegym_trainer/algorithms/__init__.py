"""From rewards to a loss, as small pure functions."""
