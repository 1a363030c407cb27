"""``singax plan``: comparing parallelism plans against the programs that XLA compiles for them."""
