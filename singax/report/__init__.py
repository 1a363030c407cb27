"""Descriptions of a job: its layers, sizes, kernels and times."""
