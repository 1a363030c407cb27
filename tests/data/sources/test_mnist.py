import gzip
import hashlib
import io
import struct
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from data.shorthand import everything, opened, refusal, write
from sklearn.datasets import load_digits

from singax.data.sources import mnist

FILES = {
    "train-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 0x803, 2, 28, 28) + bytes(1568)),
    "train-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2I2B", 0x801, 2, 7, 3)),
}


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """What the mirrors hold, by URL. No test reaches the network."""
    files = {}

    def urlopen(url, timeout):
        if url not in files:
            raise urllib.error.URLError("no route to host")
        return io.BytesIO(files[url])

    checksums = {name[:12]: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    monkeypatch.setattr(mnist.Mnist, "mirrors", ("first/", "second/"))
    monkeypatch.setattr(mnist.Mnist, "checksums", checksums)
    return files


@pytest.fixture
def _no_system_copy(monkeypatch):
    monkeypatch.setattr(mnist, "SYSTEM_FOLDER", Path("absent"))


def test_the_digits_splits_divide_the_whole_set_whatever_the_seed():
    data = opened("digits", test={"type": "digits", "split": "test"})
    train, test = everything(data.train), everything(data.tests["test"])
    assert (train["x"].shape, test["x"].shape) == ((1437, 8, 8, 1), (360, 8, 8, 1))
    ours = [np.column_stack([part["x"].reshape(-1, 64) * 16, part["y"]]) for part in (train, test)]
    theirs = np.column_stack(load_digits(return_X_y=True))
    assert sorted(np.concatenate(ours).tolist()) == sorted(theirs.tolist())
    assert set(np.bincount(test["y"])) <= {34, 35, 36, 37}
    assert opened("digits", seed=1).train.fingerprint == data.train.fingerprint


@pytest.mark.usefixtures("_no_system_copy")
def test_a_download_passes_over_a_wrong_file_and_is_kept(served):
    for name, content in FILES.items():
        served |= {f"first/{name}": b"<html>", f"second/{name}": content}
    assert everything(opened("mnist").train)["y"].tolist() == [7, 3]
    served.clear()
    assert len(opened("mnist").train) == 2


@pytest.mark.usefixtures("_no_system_copy")
def test_offline_the_message_says_what_to_do(served):
    served["first/train-images-idx3-ubyte.gz"] = b"<html>"
    message = refusal(opened, "mnist")
    assert all(part in message for part in ("offline", "checksum is wrong", "no route", "`path`"))
    assert not list(Path(".cache").rglob("*.gz"))


def test_a_given_folder_is_the_only_place_looked_in():
    for name, content in FILES.items():
        write(f"m/{name[:-3]}", gzip.decompress(content))
    source = {"type": "fashion_mnist", "path": "m"}
    assert opened(source).schema.fields["x"].shape == (28, 28, 1)
    assert "no t10k-images-idx3-ubyte" in refusal(opened, source | {"split": "test"})


@pytest.mark.skipif(
    not (mnist.SYSTEM_FOLDER / "fashion-mnist").is_dir(), reason="Fashion-MNIST is not installed"
)
def test_debians_fashion_mnist_is_found():
    rows = everything(opened({"type": "fashion_mnist", "split": "test"}).train)
    assert np.bincount(rows["y"]).tolist() == [1000] * 10
    assert (rows["x"].min(), rows["x"].max()) == (0, 1)
