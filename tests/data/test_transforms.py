import functools

import jax
import numpy as np
import pytest
from data.shorthand import arrays, everything, refusal, stored
from PIL import Image
from scipy import ndimage, stats

from singax.data import (
    TRANSFORMS,
    DataSection,
    Transform,
    augment,
    open_data,
    register_transform,
)

X = np.random.default_rng(0).uniform(1, 2, (6, 7, 9, 3)).astype(np.float32)
Y = np.arange(6) % 3
EXAMPLES = {
    "scale": {"factor": 2},
    "mean": {"image": True},
    "normalise": {},
    "singa_normalise": {"mean": "mean.csv"},
    "resize": {"size": [4, 5]},
    "centre_crop": {"size": 5},
    "random_crop": {"size": [6, 5], "padding": 1},
    "random_resized_crop": {"size": 4},
    "grey_to_rgb": {},
    "mirror": {},
    "rotation": {"degrees": 20},
    "elastic": {},
    "cutout": {"size": 3},
    "mixup": {"alpha": 1},
}
RANDOM = {"random_crop", "random_resized_crop", "mirror", "rotation", "elastic", "cutout", "mixup"}


def pipeline(*transforms, x=X, y=None, **section):
    source = arrays(x=x, y=np.arange(len(x)) % 3 if y is None else y)
    section = DataSection(train=source, transforms=transforms, **section)
    data = open_data(section, seed=0)
    run = functools.partial(augment, section, stored(data.schema))
    return jax.jit(run, static_argnames="training"), data


def applied(*transforms, training=False, **fields):
    run, data = pipeline(*transforms, **fields)
    return jax.device_get(run(everything(data.train), key=jax.random.key(1), training=training))


def ramps(count, height, width):
    """Images whose two channels are each pixel's own coordinates."""
    grid = np.stack(np.mgrid[:height, :width], axis=-1)
    return np.tile(grid.astype(np.float32), (count, 1, 1, 1))


@pytest.mark.parametrize("name", list(TRANSFORMS))
def test_every_transform_keeps_the_contract(name):
    np.savetxt("mean.csv", X[:1].reshape(1, -1), delimiter=",")
    x = X[..., :1] if name == "grey_to_rgb" else X
    run, data = pipeline({"type": name, **EXAMPLES[name]}, x=x)
    batch, rows = {"x": x, "y": Y}, np.arange(6)
    a, b = (run(batch, key=jax.random.key(k), rows=rows, training=True)["x"] for k in (0, 1))
    plain = run({"x": x}, training=False)["x"]
    assert a.shape == plain.shape == (6, *data.schema.fields["x"].shape)
    assert a.dtype == plain.dtype == np.float32
    assert np.array_equal(a, b) == (name not in RANDOM)
    if name != "mixup":  # A row's result depends on its place, and not on the rows around it.
        turned = run({"x": x[::-1], "y": Y}, key=jax.random.key(0), rows=rows[::-1], training=True)
        np.testing.assert_allclose(turned["x"][::-1], a, atol=1e-6)


def test_statistics_are_those_of_the_training_rows_after_the_earlier_transforms():
    steps = [{"type": "centre_crop", "size": 3}, {"type": "scale", "factor": 2, "offset": 1e3}]
    run, data = pipeline(*steps, "normalise", validation=0.34)
    train, held = (everything(part)["x"] for part in (data.train, data.validation))
    seen = train[:, 2:5, 3:6].astype(np.float64)
    expected = (held[:, 2:5, 3:6] - seen.mean((0, 1, 2))) / seen.std((0, 1, 2))
    np.testing.assert_allclose(run({"x": held}, training=False)["x"], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("mean", X - X.mean((0, 1, 2))),
        ({"type": "mean", "image": True}, X - X.mean(0)),
        ({"type": "mean", "value": [1, 2, 3]}, X - [1, 2, 3]),
        ({"type": "normalise", "mean": 0.5, "std": [1, 2, 4]}, (X - 0.5) / [1, 2, 4]),
        ({"type": "random_crop", "size": [3, 5]}, X[:, 2:5, 2:7]),
        ({"type": "random_resized_crop", "size": 7}, X[:, :, 1:8]),
    ],
)
def test_outside_training_a_transform_matches_numpy(transform, expected):
    np.testing.assert_allclose(applied(transform)["x"], expected, atol=1e-5)


@pytest.mark.parametrize("size", [(3, 4), (11, 20)])
def test_resizing_matches_pillow(size):
    expected = Image.fromarray(X[0, ..., 0]).resize(size[::-1], Image.Resampling.BILINEAR)
    resized = applied({"type": "resize", "size": size})["x"]
    np.testing.assert_allclose(resized[0, ..., 0], expected, atol=1e-5)


def test_random_crops_and_mirroring_reach_every_window_and_nothing_else():
    steps = {"type": "random_crop", "padding": 1}, "mirror"
    results = applied(*steps, x=np.repeat(X[:1], 400, axis=0), training=True)["x"]
    padded = np.pad(X[0], ((1, 1), (1, 1), (0, 0)))
    windows = [padded[i : i + 7, j : j + 9][:, ::s] for i, j in np.ndindex(3, 3) for s in (1, -1)]
    assert {r.tobytes() for r in results} == {window.tobytes() for window in windows}


def test_a_random_resized_crop_has_the_area_and_proportions_asked_for():
    crop = {"type": "random_resized_crop", "size": 32, "area": [0.25, 0.5], "ratio": [1, 2]}
    results = applied(crop, x=ramps(100, 24, 24), training=True)["x"]
    height, width = ((results[:, 24, 24] - results[:, 8, 8]) * 2).T
    for values, low, high in ((height * width / 24**2, 0.25, 0.5), (width / height, 1, 2)):
        np.testing.assert_allclose([values.min(), values.max()], [low, high], rtol=0.05)


def test_rotation_matches_scipy():
    x = np.concatenate([ramps(6, 7, 9), X], axis=-1)
    for before, after in zip(
        x, applied({"type": "rotation", "degrees": 30}, x=x, training=True)["x"], strict=True
    ):
        angle = np.degrees(np.arctan2(*(after[3, 5, :2] - after[3, 4, :2])))
        expected = ndimage.rotate(before, angle, reshape=False, order=1, mode="grid-constant")
        assert abs(angle) <= 30
        np.testing.assert_allclose(after, expected, atol=1e-4)


def test_elastic_distortion_moves_pixels_as_smoothed_noise_does():
    x = ramps(300, 20, 20)
    moves = (applied({"type": "elastic", "alpha": 8, "sigma": 2}, x=x, training=True)["x"] - x)[
        :, 7:13, 7:13
    ]
    noise = np.random.default_rng(0).uniform(-8, 8, x.shape)
    expected = ndimage.gaussian_filter(noise, (0, 2, 2, 0), mode="constant")[:, 7:13, 7:13]
    np.testing.assert_allclose(moves.std(), expected.std(), rtol=0.1)
    np.testing.assert_allclose(
        np.diff(moves, axis=1).std(), np.diff(expected, axis=1).std(), rtol=0.1
    )


def test_cutout_zeroes_one_patch():
    results = applied({"type": "cutout", "size": [3, 2]}, x=np.ones((50, 7, 9, 1)), training=True)
    holes = [ndimage.find_objects((image == 0).astype(int))[0] for image in results["x"]]
    sizes = {(rows.stop - rows.start, columns.stop - columns.start) for rows, columns, _ in holes}
    assert (3, 2) in sizes and sizes <= {(3, 2), (2, 2), (3, 1), (2, 1)}


def test_mixup_blends_labels_as_it_blends_rows_by_a_beta_draw():
    labels = np.arange(900) % 3
    mixed = applied({"type": "mixup", "alpha": 0.4}, x=np.eye(3)[labels], y=labels, training=True)
    np.testing.assert_allclose(mixed["y"], mixed["x"], atol=1e-6)
    assert stats.kstest(mixed["y"][np.arange(900), labels], stats.beta(0.4, 0.4).cdf).pvalue > 0.01


def test_mixup_blends_quantities_and_rests_in_evaluation():
    values = np.linspace(0, 1, 6)
    mixed = applied("mixup", x=values, y=values, training=True)
    np.testing.assert_allclose(mixed["y"], mixed["x"])
    np.testing.assert_array_equal(applied("mixup")["y"], Y)


def test_both_images_of_a_pair_are_transformed_each_in_its_own_way():
    section = DataSection(train=arrays(x=X, x2=X), transforms=[{"type": "random_crop", "size": 3}])
    data = open_data(section, seed=0)
    pair = augment(section, data.schema, {"x": X, "x2": X}, key=jax.random.key(0), training=True)
    assert pair["x"].shape == pair["x2"].shape and not np.array_equal(pair["x"], pair["x2"])


@pytest.mark.parametrize(
    ("transform", "x", "expected"),
    [
        ({"type": "centre_crop", "size": 8}, X, "the crop is [8, 8], but the images are [7, 9]"),
        ("mirror", X[:, 0, 0], "(mirror): it needs images"),
        ({"type": "mean", "value": [1, 2]}, X, "2 numbers, but there are 3 channels"),
        ({"type": "mirror", "fields": ["z"]}, X, 'no field "z"'),
        ("random_crop", X, "would do nothing"),
        ({"type": "mixup", "classes": 2}, X, "y goes up to 2"),
    ],
)
def test_a_transform_that_does_not_fit_the_data_is_refused_before_training(transform, x, expected):
    assert expected in refusal(pipeline, transform, x=x)


def test_classes_cannot_be_blended_twice():
    assert "(mixup): an earlier transform has blended" in refusal(pipeline, "mixup", "mixup")


def test_users_can_register_a_transform():
    @register_transform("test_grey")
    class Grey(Transform):
        def apply(self, x, context):
            return x.mean(axis=-1, keepdims=True)

    assert pipeline("test_grey")[1].schema.fields["x"].shape == (7, 9, 1)
