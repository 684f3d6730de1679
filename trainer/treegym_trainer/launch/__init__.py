"""Starting a run under Slurm or torchrun."""
