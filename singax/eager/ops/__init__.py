"""Eager operations as pure functions of values, and their compilation with `jax.jit`."""
