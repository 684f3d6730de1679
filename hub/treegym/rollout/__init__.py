"""Playing episodes: a loaded environment, one episode, and the loop over many."""
