"""The eager API behind `singax.tensor`, `autograd`, `opt`, `device` and `trace`.

How an operation runs, taking ``a + b`` as the example:

1. A method of `Tensor`, or a function of `functions` or `blas`, picks an `Operation` from `ops`: a
   pure JAX function of immutable `Value`s. A layer object picks a `LayerCall`, which runs the same
   layer code and kernels as a job does.
2. `tensor_base.apply` gets it compiled for these shapes and types (`ops.compiled`, with a cache),
   runs it, and wraps the results in tensors.
3. While ``autograd.training`` is true, the pullback from `jax.vjp` goes into a `TapeEntry` that the
   results point to. `backprop.backward` walks those entries from the loss to the parameters, and
   `optimizers` applies an optax update to each.

How it is traced: `singax.trace` sets `mode.capture` and calls the model on tensors that have shapes
but no values. `apply` then hands each operation to the capture instead of running it, and
`trace.rules` translates the captured operations to the layers of a graph.
"""
