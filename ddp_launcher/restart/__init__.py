"""Starting a sweep's own command again: for `detach`, `resume`, `rerun`, and in a Slurm allocation."""
