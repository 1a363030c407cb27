"""Encodings: how a field's raw values become the numbers of a batch, and back."""
