"""Small random image models with unusual settings, and the answers of Transformers and timm.

`scripts/compare-transformers --record images` rewrites image_answers.npz.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from pretrained.cases import random_weights
from safetensors.numpy import save_file

FILE = Path(__file__).with_name("image_answers.npz")

_SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
_VIT = {"model_type": "vit", **_SIZES, "intermediate_size": 10, "image_size": 8, "patch_size": 4}
_DINO = {"model_type": "dinov2", **_SIZES, "image_size": 15, "patch_size": 3}
_NAMES = ["red", "green", "blue"]
_LABELS = {"id2label": dict(enumerate(_NAMES))}
_NARROW = {"layers": [1, 2, 1, 1], "channels": [16, 4, 4, 4]}


def _timm(architecture, arguments, cfg, **settings):
    config = {"architecture": architecture, "num_classes": 3, "pretrained_cfg": cfg}
    return config | {"model_args": _NARROW | arguments} | settings, None


CASES = {
    "vit": (
        {**_VIT, "architectures": ["ViTForImageClassification"], **_LABELS, "head_dim": 5}
        | {"image_size": [8, 13], "patch_size": [4, 3], "qkv_bias": False, "layer_norm_eps": 0.01}
        | {"hidden_act": "gelu_new", "hidden_dropout_prob": 0.1},
        {"size": {"height": 8, "width": 13}, "resample": 1, "rescale_factor": 1 / 127.5}
        | {"image_mean": 1.0, "image_std": 1.0},
    ),
    "vit-base": (
        {**_VIT, "architectures": ["ViTModel"], "pooler_output_size": 5, "pooler_act": "silu"},
        {"feature_extractor_type": "DeiTFeatureExtractor", "size": 11, "crop_size": 8},
    ),
    "dinov2": (
        {**_DINO, "architectures": ["Dinov2ForImageClassification"], **_LABELS, "mlp_ratio": 3}
        | {"use_swiglu_ffn": True, "drop_path_rate": 0.1, "use_mask_token": False},
        {"image_processor_type": "BitImageProcessor", "size": 11}
        | {"crop_size": {"height": 10, "width": 19}},
    ),
    "dinov2-base": (
        {**_DINO, "architectures": ["Dinov2Model"], "qkv_bias": False, "hidden_act": "relu"},
        {"image_processor_type": "BitImageProcessorFast", "size": {"shortest_edge": 13}}
        | {"crop_size": 12, "resample": 2, "do_normalize": False},
    ),
    "resnet": _timm(
        "resnet34", {}, {"input_size": [3, 16, 16], "crop_pct": 0.83}, label_names=_NAMES
    ),
    "resnext": _timm(
        "resnext50d_32x4d",
        {"cardinality": 2, "base_width": 32, "stem_width": 4, "drop_path_rate": 0.1},
        {"input_size": [3, 17, 21], "crop_mode": "squash", "interpolation": "bilinear"},
    ),
    "resnet-base": _timm(
        "resnet14t",
        {"stem_width": 8, "channels": [4, 2, 2, 2], "in_chans": 1, "global_pool": "max"},
        {"input_size": [1, 36, 36], "crop_pct": 1.0, "mean": [0.4], "std": [0.2]},
        num_classes=0,
    ),
}
"""The ``config.json`` and the ``preprocessor_config.json`` of each."""


def write_images(folder="images"):
    """Write a wide and a tall file of noise, and return their paths."""
    Path(folder).mkdir(exist_ok=True)
    paths, random = [Path(folder, "a.png"), Path(folder, "b.png")], np.random.RandomState(0)
    for path, size in zip(paths, [(23, 47), (31, 14)], strict=True):
        Image.fromarray(random.randint(0, 256, (*size, 3)).astype(np.uint8)).save(path)
    return paths


def drawn(shapes):
    """Random weights, with positive variances and with convolutions that keep their scale."""
    arrays = random_weights(shapes)
    for name, array in arrays.items():
        if name.endswith("running_var"):
            arrays[name] = np.exp(array)
        elif name.endswith("num_batches_tracked"):
            arrays[name] = np.zeros((), np.int64)
        elif array.ndim == 4:
            arrays[name] = array * 3 / array[0].size ** 0.5
    return arrays


def weights(case):
    """A case's weights, by the names under which its library saves them."""
    with np.load(FILE) as file:
        shapes = json.loads(str(file["shapes"]))[case]
    return drawn({name: tuple(shape) for name, shape in shapes.items()})


def answers(case):
    """The library's ``pixel_values`` and outputs for the files of `write_images`."""
    with np.load(FILE) as file:
        return {k.removeprefix(f"{case}/"): file[k] for k in file if k.startswith(f"{case}/")}


def write_model(case, folder="model", arrays=None, processor=(), **settings):
    """Write a case as its library would, with changes to its settings or with other weights."""
    folder, (config, own) = Path(folder), CASES[case]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings, indent=2))
    if own:
        text = json.dumps(own | dict(processor), indent=2)
        (folder / "preprocessor_config.json").write_text(text)
    arrays = weights(case) if arrays is None else arrays
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


def error(ours, theirs):
    """The largest difference, as a share of their largest value."""
    assert ours.shape == theirs.shape
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())
