"""Sources of small built-in image datasets: ``digits``, ``mnist`` and ``fashion_mnist``."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from singax.base.errors import InputError
from singax.base.files import cache_folder, display_path, replacing
from singax.base.options import Location
from singax.base.position import Position
from singax.data.columns import ScaledPixels
from singax.data.holdout import stratified
from singax.data.rows import Rows
from singax.data.sources.array_files import Idx
from singax.data.sources.base import PixelSource, register_source

Split = Literal["train", "test"]
SYSTEM_FOLDER = Path("/usr/share/datasets")
_TIMEOUT_SECONDS = 15
_MAX_DOWNLOAD_BYTES = 256 << 20


@register_source("digits")
class Digits(PixelSource):
    """scikit-learn's 1,797 handwritten digits: x is [8, 8, 1] in [0, 1], y is 0 to 9."""

    white: ClassVar[int] = 16

    split: Split = "train"
    """The split to read. The test split is a fixed fifth of each class."""

    def read(self) -> Rows:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        chosen = stratified(labels, 360, "digits") == (self.split == "test")
        pixels = images[chosen].astype(np.uint8).reshape(-1, 8, 8, 1)
        fields = {"x": ScaledPixels(pixels, self.white), "y": labels[chosen].astype(np.int32)}
        return Rows(fields, Position(f"<digits {self.split}>"))


@register_source("mnist")
class Mnist(PixelSource):
    """MNIST's handwritten digits: x is [28, 28, 1] in [0, 1], y is 0 to 9."""

    folder_name: ClassVar[str] = "mnist"
    offline_hint: ClassVar[str] = "`type: digits` needs no download"
    mirrors: ClassVar[tuple[str, ...]] = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    checksums: ClassVar[Mapping[str, str]] = {
        "train-images": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    }

    split: Split = "train"
    """The split to read: 60,000 training rows, or 10,000 test rows."""
    path: Location | None = None
    """A folder with the IDX files. By default the cache, the system's copy, or a download."""

    def read(self) -> Rows:
        prefix = "train" if self.split == "train" else "t10k"
        images, labels = self._file(f"{prefix}-images", 3), self._file(f"{prefix}-labels", 1)
        return Idx(path=images, labels=labels).read()

    def _file(self, stem: str, rank: int) -> Path:
        """Find one of the IDX files on this machine, or else download it to the cache."""
        name = f"{stem}-idx{rank}-ubyte"
        cache = cache_folder() / "datasets" / self.folder_name
        for folder in [self.path] if self.path else [cache, SYSTEM_FOLDER / self.folder_name]:
            for spelling in (f"{name}.gz", name, f"{stem}.idx{rank}-ubyte"):
                if (folder / spelling).is_file():
                    return folder / spelling
        if self.path:
            raise InputError(
                f"there is no {name} or {name}.gz in {display_path(self.path)}",
                hint="`path` is the folder of the IDX files; without it they are downloaded",
            )
        urls = [f"{mirror}{name}.gz" for mirror in self.mirrors]
        hint = f"put the four IDX files in {cache}, or give their folder as `path`; "
        _download(urls, self.checksums[stem], cache / f"{name}.gz", hint=hint + self.offline_hint)
        return cache / f"{name}.gz"


@register_source("fashion_mnist")
class FashionMnist(Mnist):
    """Fashion-MNIST, Zalando's pictures of clothes: x is [28, 28, 1] in [0, 1], y is 0 to 9."""

    folder_name: ClassVar[str] = "fashion-mnist"
    offline_hint: ClassVar[str] = "on Debian or Ubuntu: apt install dataset-fashion-mnist"
    mirrors: ClassVar[tuple[str, ...]] = (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    )
    checksums: ClassVar[Mapping[str, str]] = {
        "train-images": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    }


def _download(urls: Sequence[str], sha256: str, path: Path, *, hint: str) -> None:
    """Download a file to ``path`` from the first of ``urls`` whose content has this SHA-256."""
    import http.client
    import urllib.request

    failures = []
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(_MAX_DOWNLOAD_BYTES)
            if hashlib.sha256(content).hexdigest() != sha256:
                failures.append(f"{url}: the checksum is wrong")
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                scratch.write_bytes(content)
            return
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"{url}: {getattr(error, 'reason', error)}")
    raise InputError(
        f"cannot download {path.name}; is this machine offline?",
        detail="\n".join(failures),
        hint=hint,
    )
