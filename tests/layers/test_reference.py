"""docs/layers.md and the script that writes it."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from layers.calling import compiled

from singax.layers import LAYERS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/layers.md").read_text("utf-8")


def test_the_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/layer-reference"))
    assert script["page"]() == PAGE, "run scripts/layer-reference"


def test_the_layer_that_the_page_teaches_works(monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setattr(LAYERS, "_members", dict(LAYERS))
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(code, {"__name__": "my_layers"})
    y = compiled("swish", np.float32([[0, 1]]), params={"beta": np.float32([1, np.log(3)])})
    np.testing.assert_allclose(y, [[0, 0.75]], rtol=1e-6)
