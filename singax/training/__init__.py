"""Training a prepared job. `singax.launching.train_job` shows how these parts fit together.

`step` has one training step as pure functions of a `state.TrainState` and a batch. `compiled_step`
compiles them for the job's devices, and `loader` supplies the batches. `loop` runs the steps, and
between them evaluates, calls the callbacks and has `writer` save logs and checkpoints.
"""
