"""Training in several processes: ``jax.distributed``, the launcher, Slurm and parameter servers."""
