"""Operating-system processes: finding a run's other processes, stop signals and child processes."""
