"""Many processes, Slurm, asynchronous groups and the check of a plan."""
