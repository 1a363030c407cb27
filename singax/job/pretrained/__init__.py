"""Expanding ``{type: pretrained}`` to ordinary layers, before the rest of a job is validated.

- `expansion`: rewrites the job's ``net``, ``blocks``, ``origin`` and ``train.init_from``.
- `use`: one entry, with the model that it names.
- `output`: what the entry gives to the next layer.
- `data`: the tokenizer or the preprocessing that the model brings to the job's data.
- `images`: the part of that which is for images.
"""
