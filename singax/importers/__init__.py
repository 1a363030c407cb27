"""Importers, which translate other frameworks' model files to singax jobs and weights.

An importer only translates. It returns the document that a YAML job would give, with the lines of
the original file, so validation, error messages and all that follows are shared with ordinary jobs.
`singax.loading` detects a file's format and imports the importer when it is needed.

- `request`: the file, the user's options for it, and notes for the user.
- `builder`: collects entries, names them, infers shapes, merges phases and records ``origin``.
- `layer_map`: the ``--map-layer`` option.
- `inputs`: chooses the data: the file's own, the user's ``--data``, or zeros of the right shapes.
- `classifier_loss`: gives a deploy net a loss, so that it can be fine-tuned.
- `protobuf`: reads protobuf text with line numbers, for `caffe` and `singa`.

To add an importer:

1. Make a subpackage with a function ``translate(request: ImportRequest, problems: Problems)`` that
   returns a `Table` of the sections ``data``, ``net``, ``train`` and ``origin``. Report every
   independent mistake to ``problems``, and use ``request.note`` for settings that are ignored.
2. Get ``data`` and the inputs' shapes from `inputs.resolve_data`. Write ``net`` and ``origin`` with a
   `builder.NetBuilder`, and ask ``request.layer_map`` about each layer first.
3. Add the format's name to ``Origin.format`` in ``job/sections/origin.py``.
4. In ``loading.py``, add it to ``Format``, ``_FORMAT_OPTIONS``, ``_detect_format`` and
   ``_DocumentReader._import``.
5. If the format has weight files, write their reader, and call it from ``prepare/warm_start.py``.

To add a Caffe layer type, declare its ``*_param`` message in ``caffe/schema.py`` and write a function
with ``@rule`` in ``caffe/rules/``; that package's docstring has an example.
"""
