"""The run folder on disk or in an object store: manifest, checkpoints, logs and status."""
