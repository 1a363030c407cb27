"""The valid jobs that are mutated, in all three formats, and the small files that they read."""

import io
import struct
import tarfile
from pathlib import Path

import caffe_files
import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import singa_files
from PIL import Image
from singa_files import classifier, dense, layer, store

ROWS = 12

_CLASSIFIER = """\
  - flatten
  - {name: logits, type: dense, units: 3}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
"""
_CONV = f"""\
  - {{name: conv, type: conv, filters: 4, kernel: 3, padding: 1}}
  - batch_norm
  - relu
  - {{type: max_pool, kernel: 2}}
{_CLASSIFIER}"""
_REGRESSION = """\
  - {name: hidden, type: dense, units: 4}
  - gelu
  - {type: dropout, rate: 0.2}
  - {name: value, type: dense, units: 1}
  - {name: loss, type: mse_loss, from: [value, y]}
  - {type: mae, from: [value, y]}
"""
_SEQUENCE = """\
  - {name: embed, type: embed, vocab: 32, units: 4}
  - %s
  - {name: logits, type: dense, units: 32}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {type: perplexity, from: [logits, y]}
"""
_SIAMESE = """\
  - {name: left, type: tower, from: x, width: 4}
  - {name: right, type: tower, from: x2, width: 4, share: left}
  - {name: loss, type: contrastive_loss, from: [left, right, y]}
blocks:
  tower:
    args: [width]
    layers:
      - {type: dense, units: $width, repeat: 2}
      - layer_norm
"""
_RBM = """\
  - {name: rbm, type: rbm, units: 3}
  - {name: loss, type: mse_loss, from: ["rbm:1", x]}
"""


def _job(source: str, net: str, data: str = "", updater: str = "adam", train: str = "") -> str:
    return (
        f"data:\n  train: {{type: {source}}}\n  {data}\nnet:\n{net}updater: {{type: {updater}}}\n"
        f"train:\n  steps: 3\n  batch_size: 4\n  {train}\n"
    )


def _transforms(*names: str) -> str:
    return f"transforms: [{', '.join(f'{{type: {name}}}' for name in names)}]"


_YAML = {
    "npz": _job(
        "npz, path: rows.npz",
        _CLASSIFIER,
        "validation: 0.25\n  test: {type: npz, path: rows.npz}\n  class_names: names.txt",
        "sgd, lr: 0.1, momentum: 0.9, schedule: {type: cosine, warmup: 1}",
        "validate_every: 1\n  early_stopping: 2\n  monitor: accuracy",
    ),
    "npy": _job(
        "npy, path: x.npy, labels: y.npy",
        _CLASSIFIER,
        _transforms("normalise", "mixup"),
        train="init_from: {path: weights.npz}\n  accumulate: 2",
    ),
    "csv": _job(
        "csv, path: table.csv, label: kind, id: id, missing: mean, unseen: zeros",
        _CLASSIFIER + "  - {type: f1, from: [logits, y]}\n",
        "test: {fraction: 0.25}",
        "adamw, lr: 1e-3, weight_decay: 0.1, clip_norm: 1",
    ),
    "parquet": _job(
        "parquet, path: table.parquet, label: size, drop: [id], standardise: [x, y]",
        _REGRESSION,
        updater="rmsprop, lr: 0.01",
    ),
    "images": _job(
        "images, path: images, size: 6, channels: 3",
        _CONV,
        _transforms("mirror", "random_crop, padding: 1", "normalise"),
    ),
    "image_list": _job(
        "image_list, path: list.txt, resize: pad",
        _CONV,
        _transforms("rotation, degrees: 10", "cutout, size: 2", "mean, image: true"),
    ),
    "tar": _job("tar, path: shard-*.tar", _CONV, _transforms("random_resized_crop, size: 4")),
    "idx": _job("idx, path: images.idx, labels: labels.idx", _CONV, _transforms("elastic")),
    "hdf5": _job("hdf5, path: files.txt", _CLASSIFIER, _transforms("scale, factor: 2")),
    "lmdb": _job("lmdb, path: database", _CLASSIFIER, _transforms("centre_crop, size: 3")),
    "cifar": _job("cifar10, path: cifar", _CLASSIFIER, _transforms("resize, size: 4")),
    "digits": _job(
        "digits, split: test", _CONV.replace("units: 3", "units: 10"), train="precision: bf16"
    ),
    "random": _job("random, shape: [4], rows: 8", _RBM, train="algorithm: {type: cd, k: 1}"),
    "pairs": _job("pairs, source: {type: npz, path: rows.npz}", _SIAMESE),
    "joined": _job(
        "joined, sources: [{type: npy, path: x.npy}, {type: dummy, fields: {y: [1]}}]", _REGRESSION
    ),
    "text": _job(
        "text, path: text.txt, length: 4, vocab: 32",
        _SEQUENCE % "{type: lstm, units: 4}",
        "test: 0.2",
        train="algorithm: bptt",
    ),
    "tokens": _job(
        "tokens, path: tokens.npy, length: 4",
        _SEQUENCE % "{type: attention, heads: 2, causal: true}",
    ),
    "extends": "extends: npz.yaml\nname: wider\ntrain: {epochs: 1, seed: 3}\ncluster: {device: cpu}\n",
}

_CAFFE_CONV = """\
layer { name: "in" type: "ImageData" top: "data" top: "label"
  image_data_param { source: "list.txt" batch_size: 4 new_height: 6 new_width: 6 shuffle: true }
  transform_param { mirror: true crop_size: 4 mean_file: "mean.binaryproto" } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" param { lr_mult: 2 }
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } } }
layer { name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "scale" type: "Scale" bottom: "conv" top: "conv" scale_param { bias_term: true } }
layer { name: "lrn" type: "LRN" bottom: "conv" top: "lrn" lrn_param { local_size: 3 } }
layer { name: "sum" type: "Eltwise" bottom: "conv" bottom: "lrn" top: "sum" }
layer { name: "pool" type: "Pooling" bottom: "sum" top: "pool"
  pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc" inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""
_CAFFE_NET = caffe_files.NET.replace("data/train", "database").replace("data/test", "database")
_CAFFE = {
    "deploy": caffe_files.DEPLOY,
    "conv": _CAFFE_CONV,
    "net": _CAFFE_NET,
    "solver": caffe_files.SOLVER.replace("models/", "") + 'weights: "net.caffemodel"\n',
    "whole": f"""\
base_lr: 0.01 lr_policy: "step" gamma: 0.5 stepsize: 2
max_iter: 3 type: "Nesterov" momentum: 0.9 weight_decay: 0.001
net_param {{\n{_CAFFE_CONV}}}
""",
}


def write_originals() -> list[Path]:
    """Write the jobs and their data in the working folder, and return the jobs' paths."""
    rng = np.random.default_rng(0)
    labels = np.arange(ROWS) % 3
    _write_arrays(rng.random((ROWS, 4), np.float32), labels)
    _write_images(rng.integers(256, size=(ROWS, 6, 6, 3), dtype=np.uint8), labels)
    _write_tables(labels)
    texts = {f"{name}.yaml": text for name, text in _YAML.items()}
    texts |= {f"{name}.prototxt": text for name, text in _CAFFE.items()}
    for name, text in texts.items():
        Path(name).write_text(text)
    return [*map(Path, texts), *_write_singa_jobs()]


def _write_singa_jobs() -> list[Path]:
    conv = "convolution_conf { num_filters: 2 kernel: 3 }"
    nets = {
        "records": [
            store((3, 4, 5), 'backend: "kvfile"'),
            layer("conv", "kCConvolution", "data", conv, "conv_w conv_b"),
            layer("pool", "kCPooling", "conv", "pooling_conf { pool: MAX kernel: 2 stride: 1 }"),
            *classifier("pool"),
        ],
        "numbers": [
            store((4,), 'backend: "textfile"', kind="kCSVInput", path="numbers.txt"),
            dense("hidden", "data", 4),
            layer("relu", "kReLU", "hidden"),
            layer("drop", "kDropout", "relu", "dropout_conf { dropout_ratio: 0.2 }"),
            *classifier("drop"),
        ],
    }
    updater = "type: kSGD base_lr: 0.01 momentum: 0.9 learning_rate { type: kFixed }"
    return [
        singa_files.write_conf(*layers, updater=updater, steps=3, name=f"{name}.conf")
        for name, layers in nets.items()
    ]


def _write_arrays(x: np.ndarray, y: np.ndarray) -> None:
    np.savez("rows.npz", x=x, y=y)
    np.save("x.npy", x)
    np.save("y.npy", y)
    np.save("tokens.npy", np.arange(100) % 32)
    np.savez("weights.npz", **{"logits.weight": x[:4, :3], "logits.bias": x[0, :3]})
    np.savetxt("numbers.txt", np.column_stack([y, x]), "%g", ",")
    with h5py.File("rows.h5", "w") as file:
        file.update(x=x, y=y)
    Path("files.txt").write_text("rows.h5\n")
    Path("names.txt").write_text("cat\ndog\nowl\n")
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 4)


def _write_images(images: np.ndarray, labels: np.ndarray) -> None:
    names = [f"images/{label}/{row}.png" for row, label in enumerate(labels)]
    with tarfile.open("shard-0.tar", "w") as shard:
        for name, image in zip(names, images, strict=True):
            Image.fromarray(image).save(content := io.BytesIO(), "PNG")
            shard.add(singa_files.write_bytes(name, content.getvalue()))
    Path("list.txt").write_text("".join(f"{name} {name.split('/')[1]}\n" for name in names))
    Path("images.idx").write_bytes(struct.pack(">4I", 0x803, ROWS, 6, 6) + images[..., 0].tobytes())
    Path("labels.idx").write_bytes(struct.pack(">2I", 0x801, ROWS) + bytes(labels.tolist()))
    batch = b"".join(bytes([label]) * 3073 for label in labels)
    singa_files.write_bytes("cifar/data_batch_1.bin", batch)
    singa_files.write_records("train.bin", caffe_files.IMAGES, caffe_files.LABELS)
    caffe_files.write_lmdb("database")
    caffe_files.write_mean("mean.binaryproto", images.mean(0).transpose(2, 0, 1))
    caffe_files.write_model()


def _write_tables(labels: np.ndarray) -> None:
    table = {
        "id": list(range(ROWS)),
        "size": [row / 2 for row in range(ROWS)],
        "colour": ["red", "blue"] * (ROWS // 2),
        "kind": [("cat", "dog", "owl")[label] for label in labels],
    }
    pyarrow.parquet.write_table(pyarrow.table(table), "table.parquet")
    table["size"][3] = ""
    rows = [table, *zip(*table.values(), strict=True)]
    Path("table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
