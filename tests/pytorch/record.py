"""Computes with PyTorch the results that the tests compare with, and stores them in results.npz.

Run `scripts/record-pytorch` after adding a case. A layer's
case holds its input `x`, its output `y` and its parameters, in singax's names and layouts.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from pytorch import stored

IMAGE, SEQUENCE = (2, 7, 6, 4), (3, 5, 4)


def draw(**shapes):
    """Random tensors by name. Zero biases and unit scales would hide mistakes."""
    random = np.random.RandomState(0)
    return {
        name: torch.tensor(random.normal(0, 1 if name == "x" else 0.5, shape)).float()
        for name, shape in shapes.items()
    }


def image_layer(function, **parameter_shapes):
    case = draw(x=IMAGE, **parameter_shapes)
    parameters = {name: case[name] for name in parameter_shapes}
    return case | {"y": function(case["x"].permute(0, 3, 1, 2), **parameters).permute(0, 2, 3, 1)}


def conv_transpose(x, weight, bias):
    weight = torch.cat(weight.permute(2, 3, 0, 1).chunk(2, 1))
    return F.conv_transpose2d(x, weight, bias, 2, 1, output_padding=1, groups=2)


def recurrent_layer(kind, gates):
    """Bidirectional, with 2 units. singax keeps a second bias only for the GRU's last gate."""
    shapes = {"weight": (4, 2 * gates), "hidden_weight": (2, 2 * gates), "bias": 2 * gates}
    if kind == "gru":
        shapes["hidden_bias"] = 2
    case = draw(x=SEQUENCE, **shapes, **{f"reverse_{k}": shape for k, shape in shapes.items()})
    weights = {}
    for ours, theirs in [("", "l0"), ("reverse_", "l0_reverse")]:
        bias, inner = case[f"{ours}bias"], case.get(f"{ours}hidden_bias", torch.zeros(0))
        weights[f"weight_ih_{theirs}"] = case[f"{ours}weight"].T
        weights[f"weight_hh_{theirs}"] = case[f"{ours}hidden_weight"].T
        weights[f"bias_ih_{theirs}"] = bias
        weights[f"bias_hh_{theirs}"] = F.pad(inner, (len(bias) - len(inner), 0))
    module = getattr(torch.nn, kind.upper())(4, 2, batch_first=True, bidirectional=True)
    module.load_state_dict(weights)
    return case | {"y": module(case["x"])[0]}


def attention():
    inner = ("query", "key", "value")
    weights = {f"{name}_weight": (4, 4) for name in (*inner, "output")}
    case = draw(x=SEQUENCE, **weights, **{f"{name}_bias": 4 for name in (*inner, "output")})
    module = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    module.load_state_dict(
        {
            "in_proj_weight": torch.cat([case[f"{name}_weight"].T for name in inner]),
            "in_proj_bias": torch.cat([case[f"{name}_bias"] for name in inner]),
            "out_proj.weight": case["output_weight"].T,
            "out_proj.bias": case["output_bias"],
        }
    )
    x, mask = case["x"], torch.arange(5) < torch.tensor([[5], [2], [3]])
    return case | {"mask": mask, "y": module(x, x, x, key_padding_mask=~mask)[0]}


def cross_entropy():
    x, labels = draw(x=SEQUENCE)["x"], torch.arange(15).reshape(3, 5) % 4
    weights = torch.tensor([1, 2, 0.5, 3])
    y = F.cross_entropy(x.mT, labels, weights, ignore_index=2, label_smoothing=0.1)
    return {"x": x, "labels": labels, "y": y}


def cnn():
    """One training pass, all in PyTorch's layouts, which the eager API shares."""
    shapes = {"conv.W": (4, 1, 3, 2), "conv.b": 4, "norm.scale": 4, "norm.bias": 4}
    case = draw(x=(3, 2, 6, 5), **shapes, **{"linear.W": (36, 3), "linear.b": 3})
    p = {name: tensor.requires_grad_() for name, tensor in case.items() if name != "x"}
    labels, mean, var = torch.tensor([2, 0, 1]), torch.zeros(4), torch.ones(4)
    z = F.conv2d(case["x"], p["conv.W"], p["conv.b"], 1, 1, groups=2)
    z = F.batch_norm(z, mean, var, p["norm.scale"], p["norm.bias"], training=True).relu()
    z = F.avg_pool2d(F.max_pool2d(z, 3, 1, 1), 2).flatten(1) @ p["linear.W"] + p["linear.b"]
    loss = F.cross_entropy(z, labels)
    loss.backward()
    gradients = {f"{name}.grad": tensor.grad for name, tensor in p.items()}
    return case | gradients | {"labels": labels, "loss": loss, "running_var": var}


def resnet18_logits(weights, images):
    """ResNet-18 in inference, from NumPy weights under torchvision's names, on NHWC images."""
    w = {name: torch.tensor(array) for name, array in weights.items()}

    def unit(x, conv, norm, stride=1):
        x = F.conv2d(x, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(w[f"{norm}.{name}"] for name in names))

    x = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in w else 1
        y = unit(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        y = unit(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def results():
    """Every case's arrays, as ``case/name``."""
    avg_pool = functools.partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    cases = {
        "conv_transpose": image_layer(conv_transpose, weight=(3, 3, 2, 6), bias=6),
        "avg_pool": image_layer(avg_pool),
        "upsample": image_layer(lambda x: F.interpolate(x, None, 3, "bilinear")),
        "group_norm": image_layer(
            lambda x, scale, bias: F.group_norm(x, 2, scale, bias), scale=4, bias=4
        ),
        "lrn": image_layer(lambda x: F.local_response_norm(x, 3, 0.5, k=2)),
        "rnn": recurrent_layer("rnn", gates=1),
        "gru": recurrent_layer("gru", gates=3),
        "lstm": recurrent_layer("lstm", gates=4),
        "attention": attention(),
        "softmax_loss": cross_entropy(),
        "cnn": cnn(),
        "resnet18": {"y": resnet18_logits(stored.resnet18_weights(), stored.resnet18_images())},
    }
    return {
        f"{case}/{name}": tensor.detach().numpy()
        for case, tensors in cases.items()
        for name, tensor in tensors.items()
    }


if __name__ == "__main__":
    np.savez_compressed(stored.FILE, **results())
    print(f"wrote {stored.FILE} with PyTorch {torch.__version__}")
