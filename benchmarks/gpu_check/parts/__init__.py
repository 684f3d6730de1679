"""Each module is one part of the check, with a function `run(checks)`. `__main__` runs one."""
