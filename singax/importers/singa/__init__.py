"""The importer of the job files and checkpoints of SINGA 0.1 to 0.3.

`job` is the entry point. `dialects` reads the file with `schema` and upgrades older syntax, and
`phases` selects each phase's layers. `data`, `net`, `updater`, `train` and `cluster` each write the
job's section of that name. `net` calls a rule from `layers` for each layer; to add a layer type, name
it in `layer_types` and write its rule there. `checkpoints` reads weights.
"""
