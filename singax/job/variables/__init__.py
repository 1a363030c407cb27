"""The values that a job computes: ``$name``, ``"${arithmetic}"`` and ``$data.<size>``."""
