"""Masks and target images move with the image."""

from pathlib import Path

import jax
import numpy as np
import pytest
from data.shorthand import arrays, everything, refusal, stored
from data.test_transforms import EXAMPLES, applied, ramps
from PIL import Image
from small_jobs import cli

import singax
from singax.data import TRANSFORMS, Schema, Transform, augment, baseline, register_transform
from singax.job import job_data

GEOMETRIC = [name for name, member in TRANSFORMS.items() if member.geometric]
RNG = np.random.default_rng(0)
X = RNG.uniform(1, 2, (6, 8, 8, 1)).astype(np.float32)
MASK = 1 + (X[..., 0] > 1.5).astype(np.int32)
PIXELWISE = [{"name": "logits", "type": "conv", "filters": 3, "kernel": 1}]
LOSS = {"name": "loss", "type": "softmax_loss", "from": ["logits", "y"]}
CROP = {"type": "random_crop", "size": 6, "padding": 2}


def job_of(*transforms, net=(*PIXELWISE, LOSS), roles=(), **fields):
    source = arrays(**{"x": X, "y": MASK} | fields)
    data = {"train": source, "test": source, "transforms": list(transforms), "roles": dict(roles)}
    return singax.load_job({"data": data, "net": list(net), "train": {"steps": 2, "batch_size": 6}})


def batch_of(job, schema=None):
    data = job_data(job, schema)
    run = jax.jit(lambda b, key: augment(job.data, stored(data.schema), b, key=key, training=True))
    return jax.device_get(run(everything(data.train), jax.random.key(0)))


def without_per_pixel(job):
    """The schema of a run that was stored before masks were moved."""
    unmoved = job_data(job_of(*job.data.transforms, roles={"y": "values"})).schema.to_json()
    del unmoved["per_pixel"]
    return Schema.from_json(unmoved)


@pytest.mark.parametrize(
    ("name", "training"), [*((name, True) for name in GEOMETRIC), ("random_resized_crop", False)]
)
def test_a_mask_takes_the_label_of_the_nearest_source_pixel(name, training):
    x = np.concatenate([ramps(6, 7, 9), np.ones((6, 7, 9, 1))], -1)
    labels = np.tile(1 + np.arange(63).reshape(7, 9), (6, 1, 1))
    options = EXAMPLES[name] | ({"alpha": 8} if name == "elastic" else {})
    found = applied({"type": name, **options}, x=x, y=labels, training=training)
    assert found["y"].dtype == np.int32 and found["y"].shape == found["x"].shape[:3]
    inside, outside = found["x"][..., 2] > 0.999, found["x"][..., 2] == 0
    sources = np.stack(np.divmod(found["y"] - 1, 9), -1)
    # Antialiasing shifts the image's own coordinates a little.
    slack = 0.85 if "resize" in name else 0.501
    assert inside.mean() > 0.5 and np.abs(sources - found["x"][..., :2])[inside].max() < slack
    assert not found["y"][outside].any()


@pytest.mark.parametrize(
    "mask",
    [MASK[..., None], MASK.astype(np.uint8), np.eye(3)[MASK], MASK[..., None] / 4, X[..., 0]],
    ids=["channel", "bytes", "one-hot", "float", "depth"],
)
def test_every_form_of_mask_is_resized_as_pillow_does_by_nearest_neighbour(mask):
    found = applied({"type": "resize", "size": [11, 5]}, x=X, y=mask)["y"]
    plane = Image.fromarray(np.atleast_3d(mask[0])[..., -1].astype(np.float32))
    expected = plane.resize((5, 11), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(np.atleast_3d(found[0])[..., -1], expected)
    assert found.shape == (6, 11, 5, *mask.shape[3:])


@pytest.mark.parametrize("fields", [None, ["x", "y"]])
def test_a_target_image_is_interpolated_as_the_input_is(fields):
    found = applied({"type": "rotation", "degrees": 40, "fields": fields}, x=X, y=X, training=True)
    np.testing.assert_array_equal(found["y"], found["x"])


def test_a_mask_is_not_rescaled_or_cut_out_and_both_images_of_a_pair_follow_it(caplog):
    steps = "mirror", {"type": "cutout", "size": 2}, {"type": "scale", "factor": 2}
    found = batch_of(job_of(*steps, x2=X))
    for image in (found["x"][..., 0], found["x2"][..., 0]):
        np.testing.assert_array_equal(found["y"][image > 0], 1 + (image[image > 0] > 3))
    assert found["y"].min() == 1 and not np.array_equal(found["y"], MASK) and not caplog.text


@pytest.mark.parametrize("ignore", [None, 255])
def test_padding_gets_the_label_that_the_loss_ignores_or_else_0(ignore):
    found = batch_of(job_of(CROP, net=[*PIXELWISE, LOSS | {"ignore": ignore}]))
    image = found["x"][..., 0]
    assert (image == 0).any()
    np.testing.assert_array_equal(found["y"], np.where(image == 0, ignore or 0, 1 + (image > 1.5)))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_mixup_blends_a_masks_classes_and_not_their_numbers(dtype):
    job = job_of({"type": "mixup", "alpha": 1}, "mirror", x=np.eye(3)[MASK], y=MASK.astype(dtype))
    found = batch_of(job)
    np.testing.assert_allclose(found["y"], found["x"], atol=1e-6)
    assert len(np.unique(found["y"])) > 2


def test_mixup_blends_a_binary_mask_under_a_sigmoid_as_it_is():
    net = [PIXELWISE[0] | {"filters": 1}, LOSS | {"type": "sigmoid_loss"}]
    found = batch_of(
        job_of({"type": "mixup", "alpha": 1}, net=net, x=MASK[..., None] - 1.0, y=MASK - 1)
    )
    np.testing.assert_allclose(found["y"], found["x"][..., 0], atol=1e-6)


def test_a_label_that_only_has_the_images_size_stays_and_is_asked_about(caplog):
    net = [
        "flatten",
        {"type": "dense", "units": 64},
        {"name": "logits", "type": "reshape", "shape": [8, 8]},
        LOSS | {"type": "mse_loss"},
    ]
    np.testing.assert_array_equal(batch_of(job_of("mirror", net=net))["y"], MASK)
    assert "`roles: {y: mask}`" in caplog.text
    caplog.clear()
    for role, moves in (("values", False), ("mask", True)):
        found = batch_of(job_of("mirror", net=net, roles={"y": role}))
        assert np.array_equal(found["y"], MASK) != moves
    assert not caplog.text


def test_a_mask_of_another_resolution_is_warned_of_and_follows_once_stated(caplog):
    pooled = [{"type": "max_pool", "kernel": 2}, *PIXELWISE, LOSS]
    small = MASK.reshape(6, 4, 2, 4, 2).max((2, 4))
    job_data(job_of("mirror", net=pooled, y=small))
    assert "mirror moves x, and its target y, [4, 4], stays" in caplog.text
    found = batch_of(job_of("mirror", net=pooled, y=small, roles={"y": "mask"}))
    np.testing.assert_array_equal(
        found["y"], 1 + (found["x"].reshape(6, 4, 2, 4, 2).max((2, 4)) > 1.5)
    )
    job = job_of(CROP, net=pooled, y=small, roles={"y": "mask"})
    assert "y is [4, 4] and x is [8, 8]" in refusal(job_data, job)


def test_a_transform_that_lists_only_the_image_is_warned_of(caplog):
    found = batch_of(job_of({"type": "mirror", "fields": ["x"]}))
    assert np.array_equal(found["y"], MASK) and "add y to the transform's `fields`" in caplog.text


def test_a_net_that_restores_the_size_keeps_its_target_at_full_size(caplog):
    grow = {"type": "conv_transpose", "filters": 3, "kernel": 2, "stride": 2, "name": "logits"}
    job = job_of({"type": "resize", "size": 4}, net=[grow, LOSS])
    assert job_data(job).schema.fields["y"].shape == (8, 8) and not caplog.text
    assert job_data(job, without_per_pixel(job)).schema.fields["y"].shape == (8, 8)


def test_a_run_that_was_stored_with_still_masks_resumes_with_moving_ones():
    found = batch_of(job := job_of("mirror"), without_per_pixel(job))
    np.testing.assert_array_equal(found["y"], 1 + (found["x"][..., 0] > 1.5))
    assert not np.array_equal(found["y"], MASK)


def test_the_mask_of_an_imported_net_is_channels_first():
    fields = {"data": "x", "y": "y"}
    source = {"type": "adapted", "source": arrays(x=X, y=MASK[:, None]), "fields": fields}
    section = singax.data.DataSection(train=source, transforms=[CROP])
    data = singax.data.open_data(section, seed=0)
    batch = everything(data.train)
    found = augment(section, data.schema, batch, key=jax.random.key(0), training=True)
    np.testing.assert_array_equal(found["y"], 1 * (found["data"] > 0) + (found["data"] > 1.5))


def test_your_own_geometric_transform_moves_masks():
    @register_transform("test_transpose")
    class Transpose(Transform):
        geometric = "fixed"

        def apply(self, x, context):
            return x.swapaxes(1, 2)

    np.testing.assert_array_equal(applied("test_transpose", x=X, y=MASK)["y"], MASK.swapaxes(1, 2))


def test_channels_first_arrays_and_impossible_roles_are_pointed_out(caplog):
    applied("mirror", x=np.zeros((2, 3, 8, 8)))
    assert "looks channels-first" in caplog.text
    job = job_of("mirror", y=np.arange(6), roles={"y": "mask"})
    assert "y cannot have the role mask" in refusal(job_data, job)


@pytest.mark.slow
def test_a_cropped_segmentation_trains_and_is_tested_predicted_and_reported_on_the_centre():
    np.savez("d.npz", x=X, y=MASK)
    source = {"type": "npz", "path": "d.npz"}
    job = {
        "data": {"train": source, "test": source, "transforms": ["mixup", CROP, "mirror"]},
        "net": [
            *PIXELWISE,
            LOSS,
            {"name": "accuracy", "type": "accuracy"} | {"from": LOSS["from"]},
        ],
        "train": {"steps": 2, "batch_size": 6},
    }
    run = singax.train(singax.load_job(job), "run", progress=False)
    right = run.predict(X)["logits"].argmax(-1) == MASK[:, 1:7, 1:7]
    assert run.evaluate()["test"]["accuracy"] == pytest.approx(right.mean())
    majority = MASK[:, 1:7, 1:7] == np.bincount(MASK.ravel()).argmax()
    assert run.baselines()["test"]["accuracy"] == majority.mean()
    assert cli("report", "run", "--output", "report.html").exit_code == 0
    assert f"{(~right).sum()} wrong" in Path("report.html").read_text()


@pytest.mark.parametrize("form", ["numbers", "one-hot", "values"])
def test_the_baseline_scores_the_pixels_that_the_net_is_scored_on(form):
    y = {"numbers": MASK, "one-hot": np.eye(3)[MASK], "values": X}[form]
    net = [PIXELWISE[0] | {"filters": 1}, LOSS | {"type": "mse_loss"}]
    job = job_of({"type": "centre_crop", "size": 2}, y=y, **({"net": net} if y is X else {}))
    data, kind = job_data(job), "values" if y is X else "probabilities"
    found = baseline(data.tests["test"], data.schema, "y", kind, transforms=job.data.transforms)
    if y is X:
        assert found["mse"] == pytest.approx(X[:, 3:5, 3:5].var(0).mean(), rel=1e-5)
    else:
        assert found["accuracy"] == (MASK[:, 3:5, 3:5] == np.bincount(MASK.ravel()).argmax()).mean()
