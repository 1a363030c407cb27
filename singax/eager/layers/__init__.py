"""Layer objects for eager models."""
