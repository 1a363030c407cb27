"""The layers whose conventions are PyTorch's, against PyTorch itself where it is installed."""

import numpy as np
import pytest
from layers.calling import compiled, parse, variables

torch = pytest.importorskip("torch")
F = torch.nn.functional

rng = np.random.default_rng(0)
IMAGE, SEQUENCE = (np.float32(rng.normal(size=shape)) for shape in [(2, 7, 6, 4), (3, 5, 4)])


def tensors(layer, x):
    return {k: torch.tensor(v) for k, v in variables(parse(layer), (x,))[0].items()}


def transposed_conv(x, p):
    weight = torch.cat(p["weight"].permute(2, 3, 0, 1).chunk(2, 1))
    return F.conv_transpose2d(x, weight, p["bias"], 2, 1, output_padding=1, groups=2)


@pytest.mark.parametrize(
    ("layer", "oracle"),
    [
        (
            "conv_transpose, filters: 6, kernel: 3, stride: 2, padding: 1, output_padding: 1, "
            "groups: 2",
            transposed_conv,
        ),
        (
            "avg_pool, kernel: 3, stride: 2, padding: 1, ceil: true",
            lambda x, p: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        ),
        ("upsample, scale: 3, mode: bilinear", lambda x, p: F.interpolate(x, None, 3, "bilinear")),
        ("group_norm, groups: 2", lambda x, p: F.group_norm(x, 2, p["scale"], p["bias"])),
        ("lrn, size: 3, alpha: 0.5, k: 2", lambda x, p: F.local_response_norm(x, 3, 0.5, k=2)),
    ],
)
def test_image_layers(layer, oracle):
    expected = oracle(torch.tensor(IMAGE).permute(0, 3, 1, 2), tensors(layer, IMAGE))
    np.testing.assert_allclose(compiled(layer, IMAGE), expected.permute(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_recurrent_layers(kind):
    layer = f"{kind}, units: 2, bidirectional: true"
    p, weights = tensors(layer, SEQUENCE), {}
    for ours, theirs in [("", "l0"), ("reverse_", "l0_reverse")]:
        bias, inner = p[f"{ours}bias"], p.get(f"{ours}hidden_bias", torch.zeros(0))
        weights[f"weight_ih_{theirs}"] = p[f"{ours}weight"].T
        weights[f"weight_hh_{theirs}"] = p[f"{ours}hidden_weight"].T
        weights[f"bias_ih_{theirs}"] = bias
        weights[f"bias_hh_{theirs}"] = F.pad(inner, (len(bias) - len(inner), 0))
    module = getattr(torch.nn, kind.upper())(4, 2, batch_first=True, bidirectional=True)
    module.load_state_dict(weights)
    expected = module(torch.tensor(SEQUENCE))[0].detach()
    np.testing.assert_allclose(compiled(layer, SEQUENCE), expected, atol=1e-5)


def test_attention():
    layer, mask = "attention, heads: 2", np.arange(5) < np.array([[5], [2], [3]])
    p, x, inner = tensors(layer, SEQUENCE), torch.tensor(SEQUENCE), ("query", "key", "value")
    module = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    module.load_state_dict(
        {
            "in_proj_weight": torch.cat([p[f"{name}_weight"].T for name in inner]),
            "in_proj_bias": torch.cat([p[f"{name}_bias"] for name in inner]),
            "out_proj.weight": p["output_weight"].T,
            "out_proj.bias": p["output_bias"],
        }
    )
    expected = module(x, x, x, key_padding_mask=torch.tensor(~mask))[0].detach()
    np.testing.assert_allclose(compiled(layer, SEQUENCE, masks=(mask,)), expected, atol=1e-5)


def test_cross_entropy_with_smoothing_weights_and_an_ignored_label():
    layer = "softmax_loss, label_smoothing: 0.1, class_weights: [1, 2, 0.5, 3], ignore: 2"
    labels, weights = np.arange(15).reshape(3, 5) % 4, torch.tensor([1, 2, 0.5, 3])
    expected = F.cross_entropy(
        torch.tensor(SEQUENCE).mT,
        torch.tensor(labels),
        weights,
        ignore_index=2,
        label_smoothing=0.1,
    )
    value = parse(layer).value(compiled(layer, SEQUENCE, labels))
    assert value == pytest.approx(float(expected), rel=1e-5)
