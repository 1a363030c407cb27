"""Short ways to write data, open it and see it refused."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from singax.base.errors import InputError
from singax.data import Arrays, DataSection, Schema, open_data


def opened(train, *, seed=0, schema=None, **section):
    return open_data(DataSection(train=train, **section), seed=seed, schema=schema)


def arrays(**fields):
    return Arrays(fields=fields)


def everything(dataset):
    return dataset.take(np.arange(len(dataset)))


def refusal(function, *args, **kwargs):
    with pytest.raises(InputError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def stored(schema):
    """The schema as a run folder gives it back."""
    return Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False)))


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def csv(content, name="t.csv", **options):
    return {"type": "csv", "path": write(name, content), **options}


def image(pixels, format="PNG", **options):
    file = io.BytesIO()
    picture = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    picture.save(file, format, **options)
    return file.getvalue()


def flat(value, shape=(4, 6, 3)):
    return image(np.full(shape, value, np.uint8))
