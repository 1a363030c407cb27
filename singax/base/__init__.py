"""What every other package builds on: errors, source positions, options and registries."""
