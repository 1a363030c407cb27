"""Tensors, a tape and layer objects, behind `singax.tensor`, `autograd`, `opt`, `device` and `trace`.

Everything that computes is an `Operation`, run by `tensors.apply`: as a cached `Program`, whose
pullback goes on the tape, or under `trace` as nodes of a graph.
"""
