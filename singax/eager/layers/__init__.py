"""Layer objects for eager models: the registered layers, holding their own parameters."""
