"""Our environments under other trainers. Each module needs only its own trainer to be installed."""
