"""Pretrained models in the format of huggingface.co, as ordinary layers and weights.

- `hub`: from a model's name or folder to its local files, at one commit.
- `settings`: reading ``config.json`` and the files beside it, with errors that name the line.
- `family`: the base class of a model family. `families` has one file for each.
- `names`: the table that matches a net's arrays with the stored ones, in both directions.
- `weights`: reading safetensors files, one array at a time.
- `sentence`: the pooling of sentence-transformers.
- `preprocessing`: the base class of image families, and how they prepare image files.
- `timm`: the base class of timm's families, whose ``config.json`` has a form of its own.
- `model`: `Model`, which joins these, and is what other packages use.
- `matching`: loading the stored weights into the arrays of a `Model`.

Nothing here knows of jobs or nets, and nothing from a model's files is executed or unpickled.
"""
