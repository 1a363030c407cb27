from pathlib import Path

import numpy as np
from data.shorthand import flat, refusal, write

from singax.starter.config import Choices
from singax.starter.infer_config import infer_config


def table(label):
    rows = (
        f"{i},{i % 7 or ''},{'NS'[i % 2]},x,note {i // 2 * 2 + i % 2 * (i > 1)},{label(i)}\n"
        for i in range(100)
    )
    return Path(write("t.csv", "CustomerID,age,region,same,remark,outcome\n" + "".join(rows)))


def test_a_folder_of_images_with_its_own_test_set():
    for i in range(24):
        write(
            f"pets/{'test' if i < 4 else 'train'}/{'ab'[i % 2]}/{i}.png", flat(i, (80 + i, 90, 3))
        )
    found = infer_config(Path("pets"))
    assert (found.task, found.input_shape, found.outputs) == ("classification", (64, 64, 3), 2)
    assert found.data["test"]["path"].name == "test"


def test_an_archive_as_keras_writes_it():
    x, y = np.zeros((40, 4)), np.arange(40) % 5
    np.savez("k.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    found = infer_config(Path("k.npz"))
    assert (found.task, found.outputs) == ("classification", 5)
    assert found.data["test"]["fields"] == {"x": "x_test", "y": "y_test"}


def test_a_text():
    found = infer_config(Path(write("t.txt", "abc " * 300)))
    assert (found.task, found.input_shape, found.outputs) == ("language_model", (64,), 5)


def test_what_cannot_be_guessed_is_refused():
    assert 'did you mean "outcome"' in refusal(infer_config, table(str), Choices(["outcom"]))
    assert "t.doc: cannot tell" in refusal(infer_config, Path(write("t.doc", "")))
