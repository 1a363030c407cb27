"""The importer of Caffe 1.0's nets, solvers, data layers and weights.

`job` is the entry point. `solver` and `prototxt` read the files with `schema`, and `data` translates
the data layers. `net` runs a `translator.NetTranslator` for each phase, which calls a rule from
`rules` for each layer, and then adds the layer's `params` and checks for `unused_fields`. `weights`
reads a ``.caffemodel``, with the array layouts in `blobs`.
"""
