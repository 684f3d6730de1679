"""The program inside a sandbox. It imports nothing of the rest of the package, which is not there."""
