"""Foundations for every other package: errors, source positions, typed options and registries."""
