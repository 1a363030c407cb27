"""Writing prototxt text from Python values, for the test cases."""

import numpy as np


def fields(**values):
    """Prototxt for keyword fields. Lists repeat, dictionaries nest, and None is left out."""
    lines = []
    for name, given in values.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, dict):
                lines.append(f"{name} {{ {fields(**value)} }}")
            elif value is not None:
                lines.append(f"{name}: {str(value).lower() if isinstance(value, bool) else value}")
    return " ".join(lines)


def layer(kind, name, bottoms, tops=None, **values):
    """Prototxt for a layer with space-separated ``bottoms`` and ``tops`` (by default ``name``)."""
    tops = name if tops is None else tops
    links = {"bottom": quoted(bottoms), "top": quoted(tops)}
    return fields(layer={"name": f'"{name}"', "type": f'"{kind}"', **links, **values}) + "\n"


def declared(inputs):
    shapes = [{"dim": np.shape(array)} for array in inputs.values()]
    return layer("Input", "input", "", " ".join(inputs), input_param={"shape": shapes})


def quoted(names):
    return [f'"{name}"' for name in names.split()]
