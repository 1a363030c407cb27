"""A search over a job's keys, in which each trial is an ordinary run."""
