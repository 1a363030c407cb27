"""The passes that merge groups of layers into one node, and the fused layers that they create."""
