"""The augmentation that `singax init` chooses for images."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from data.shorthand import image, write
from sklearn.datasets import load_digits
from small_jobs import cli

from singax.starter import write_starter

VERTICAL = {"type": "mirror", "direction": "vertical"}
SHIFT = {"type": "random_crop", "padding": 1}


def transforms(data="d"):
    text = write_starter(Path("job"), Path(data))[0].read_text()
    return yaml.safe_load(text)["data"].get("transforms"), text


def stamped(shape, rng):
    """A noisy colour image with a white ``shape`` somewhere."""
    pixels, (top, left) = rng.integers(0, 60, (16, 16, 3), np.uint8), rng.integers(0, 12, 2)
    pixels[top : top + 5, left : left + 5][shape] = 255
    return pixels


def test_digits_are_shifted_and_not_mirrored_even_in_colour():
    digits = load_digits()
    for number in range(200):
        pixels = np.uint8(digits.images[number][..., None] * [15, 10, 5])
        write(f"d/{digits.target[number]}/{number}.png", image(pixels))
    found, text = transforms()
    assert found == [SHIFT] and "left and right differ" in text and "--model" in text


@pytest.mark.parametrize("by_direction", [True, False])
def test_shapes_are_mirrored_unless_their_direction_is_their_class(by_direction):
    rng, wedge = np.random.default_rng(0), np.tri(5, dtype=bool)
    for number in range(80):
        shape = wedge[:, :: rng.choice([1, -1])][:: 1 - 2 * (number % 2)]
        shape = wedge[:, :: 1 - 2 * (number % 2)] if by_direction else shape
        write(f"d/{number % 2}/{number}.png", image(stamped(shape, rng)))
    assert transforms()[0] == ([SHIFT] if by_direction else [SHIFT, "mirror"])


@pytest.mark.parametrize("sided", [True, False])
def test_masks_whose_classes_are_left_and_right_are_mirrored_only_vertically(sided):
    rng = np.random.default_rng(0)
    for number in range(50):
        pixels = stamped(np.ones((5, 5), bool), rng)
        classes = 1 + (np.arange(16) > 7) if sided else 1
        write(f"d/images/{number}.png", image(pixels))
        write(f"d/masks/{number}.png", image(np.uint8((pixels[..., 0] == 255) * classes)))
    assert transforms()[0] == ([VERTICAL] if sided else ["mirror", VERTICAL])


def test_a_dozen_masks_that_are_all_at_the_top_are_not_turned_upside_down():
    rng, sky = np.random.default_rng(0), np.zeros((16, 16), np.uint8)
    sky[:5] = 255
    for number in range(12):
        write(f"d/images/{number}.png", image(rng.integers(0, 255, (16, 16), np.uint8)))
        write(f"d/masks/{number}.png", image(sky))
    assert transforms()[0] == ["mirror"]


def test_one_hot_labels_get_the_job_of_the_classes_that_they_mark():
    write("a.png", image(np.zeros((8, 8), np.uint8)))
    jobs = []
    for name, labels in (("hot", ["1 0 0", "0 1 0", "0 0 1"]), ("named", "abc")):
        listed = write(f"{name}.txt", "".join(f"a.png {each}\n" for each in 10 * labels))
        assert cli("init", name, "--data", listed, "--task=classification").exit_code == 0
        job = yaml.safe_load(Path(name, "job.yaml").read_text())
        jobs.append((job["data"]["transforms"], job["train"]))
    assert jobs[0] == jobs[1]


@pytest.mark.parametrize(
    ("labels", "separator", "loss"),
    [
        (["a;b", "b", "", "c;a", "a"], ";", "sigmoid_loss"),
        (["1,3", "2", "1,2,3", "3"], ",", "sigmoid_loss"),
        (["1,0", "0,0", "1,1"], None, "sigmoid_loss"),
        (["lion, cub", "tabby, cat"], None, "softmax_loss"),
        (["0.5", "1.25", "7.5"], None, "mse_loss"),
    ],
)
def test_an_image_list_gets_its_task_and_a_regression_no_augmentation(labels, separator, loss):
    write("a.png", image(np.zeros((8, 8), np.uint8)))
    found, text = transforms(write("l.txt", "".join(f"a.png {each}\n" for each in 10 * labels)))
    assert yaml.safe_load(text)["data"]["train"].get("separator") == separator
    assert f"type: {loss}" in text and (found is None) == (loss == "mse_loss")
