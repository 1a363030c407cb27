"""Hyperparameter sweeps: grid or random search over a job's keys, with one ordinary run per trial.

`search` is the entry point. It expands the `space` into checked `trials`, keeps them in a `folder`
and trains them, on this machine (`local`) or on Slurm (`slurm_array`); `ranking` orders the results.
With `repeats` over seeds or folds, `summary` ranks each setting by its mean instead.
"""
