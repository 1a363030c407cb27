"""Declare a neural net in a file; compile it to JAX and train it."""
