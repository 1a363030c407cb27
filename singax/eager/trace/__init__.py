"""`singax.trace`: turning an eager model into a graph that a job can train and export.

`capture` records the model's operations, `rules` and `objective` translate them to layers, and
`builder` names the nodes and collects their weights. `tracing` runs these once for training and
once for evaluation, and merges the results into a `Traced`.
"""
