"""Chat templates: from messages to token ids, and from sampled text to a message."""
