"""SINGA's own example jobs, where they are at hand."""

import numpy as np
import pytest
from singa_files import trained, write_bytes, write_records
from small_jobs import ROOT, cli, records

CORPUS = ROOT.parent / "shared" / "corpus" / "singa"
MODEL = CORPUS / "2015_split_mnist_mlp_string_types.conf"

pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="SINGA's examples are not at hand")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(CORPUS.glob("*.conf")), ids=lambda path: path.stem)
def test_every_file_passes_check(path):
    words = [MODEL, "--cluster", path] if "cluster" in path.name else [path]
    shape = ["--input-shape", "3,32,32"] if "sharddata" in path.name else []
    result = cli("check", *words, *shape)
    assert result.exit_code == 0, result.stderr


def write_pictures(folder, shape):
    """Ten patterns with noise."""
    chance, y = np.random.default_rng(0), np.arange(100) % 10
    x = 200 * chance.integers(2, size=(10, *shape))[y] + chance.integers(56, size=(100, *shape))
    for name in ("train_data.bin", "test_data.bin"):
        write_records(f"examples/{folder}/{name}", x.astype(np.uint8), y)
    write_records(f"examples/{folder}/image_mean.bin", [x.mean(0)])


def write_text():
    write_bytes("examples/char-rnn/linux_input.txt", b"static int count = 0;\n" * 60)
    write_bytes("examples/char-rnn/vocab.txt", b"\n" + bytes(range(32, 132)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write_data", "narrowed"),
    [
        ("mnist_mlp_job", lambda: write_pictures("mnist", (28, 28)), ""),
        ("cifar10_hybrid", lambda: write_pictures("cifar10", (3, 32, 32)), ""),
        ("rbm1", lambda: write_pictures("mnist", (28, 28)), ""),
        ("char_rnn_job", write_text, "gru1"),
    ],
)
def test_a_job_trains_and_its_loss_falls(name, write_data, narrowed):
    write_data()
    changes = ["train.steps=8", "train.display_every=2", "train.batch_size=10"]
    changes += [f"net.{layer}.units=128" for layer in narrowed.split()]
    trained(CORPUS / f"{name}.conf", overrides=changes)
    first, *_, last = (line["metrics"] for line in records("run", "train"))
    assert last["loss"] < first["loss"]
