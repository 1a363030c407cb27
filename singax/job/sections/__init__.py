"""The typed sections of a job file; ``data`` and ``updater`` are defined in their own packages."""
