"""Other hubs' environments under ours.

The host imports only `wrapping`. The other modules are copied into the packages that it generates, and run in
their workers, so they import nothing of the hub.
"""
