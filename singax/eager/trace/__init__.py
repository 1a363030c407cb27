"""`singax.trace`: turning an eager model into a graph."""
