"""What a job costs: the summary of ``singax check``, step timings and per-layer profiles."""
