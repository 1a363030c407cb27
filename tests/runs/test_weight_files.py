"""Weights of unusual types are read exactly, or refused with the file's and the array's name."""

import json

import ml_dtypes
import numpy as np
import pytest

from singax.base.errors import InputError
from singax.runs.weights import read_weights


def safetensors_file(folder, **tensors):
    header, content = {}, b""
    for name, (dtype, shape, raw) in tensors.items():
        offsets = [len(content), len(content := content + raw)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (path := folder / "w.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + content)
    return path


@pytest.mark.parametrize(
    ("dtype", "raw", "values"),
    [
        ("F8_E4M3", b"\x38\xfe", [1, -448]),
        ("F8_E5M2", b"\x3c\xfb", [1, -57344]),
        ("BF16", b"\x80\x3f\x20\xc0", [1, -2.5]),
        ("I16", b"\x01\x00\xfe\xff", [1, -2]),
    ],
)
def test_small_types_are_read_by_their_definition(dtype, raw, values, tmp_path):
    weights = read_weights(safetensors_file(tmp_path, w=(dtype, [1, 2], raw)))
    assert weights["w"].astype(np.float32).tolist() == [values]


@pytest.mark.parametrize("dtype", ["F8_E4M3", "I8"])
@pytest.mark.parametrize("scale", ["fc.weight_scale", "fc.weight.absmax"])
def test_quantized_weights_are_not_loaded_without_their_scale(dtype, scale, tmp_path):
    tensors = {"fc.weight": (dtype, [1, 1], b"8"), scale: ("F16", [], b"\0\x38")}
    with pytest.raises(InputError, match=f'w.safetensors: "fc.weight" is quant.*"{scale}"'):
        read_weights(safetensors_file(tmp_path, **tensors))


def test_types_that_cannot_be_read_are_named(tmp_path):
    with pytest.raises(InputError, match=r'w.safetensors: "w" has the type F4'):
        read_weights(safetensors_file(tmp_path, w=("F4", [2], b"\x11")))
    np.savez(tmp_path / "w.npz", w=np.ones(2, ml_dtypes.bfloat16))
    with pytest.raises(InputError, match=r'(?s)w.npz: "w" holds.*bfloat16'):
        read_weights(tmp_path / "w.npz")
