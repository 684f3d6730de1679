"""What treegym needs of the machine: its home folder, caches, uv, the terminal and signals."""
