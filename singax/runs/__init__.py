"""The run folder: its manifest, lock, checkpoints and logs."""
