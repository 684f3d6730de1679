"""Workers and sandboxes on the nodes of a Ray cluster. Only `connection` can be imported without Ray."""
