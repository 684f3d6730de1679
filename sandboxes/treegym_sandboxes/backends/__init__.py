"""The ways to start the guest: under bubblewrap, in a container, or with no protection."""
