"""Running a causal net one token at a time, with a cache that is derived from its graph.

`rewrite` is the pass, `cached_layers` what it puts in, and `Decoder` the resulting pure functions.
"""

from singax.compiler.decoding.decoder import Cache, Decoder, graph_of
from singax.compiler.decoding.rewrite import context_limit, first_uncacheable

__all__ = ["Cache", "Decoder", "context_limit", "first_uncacheable", "graph_of"]
