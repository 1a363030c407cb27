"""Writing and reading ``.npz`` files one array at a time, so that none needs a second copy."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an ``.npz`` file. Unlike `numpy.savez`, it can take the key ``file``."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def each_array(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a file's names and arrays. If it is damaged, errors of several kinds are raised."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if archive.getinfo(name).header_offset < 0:  # it would raise a disk's OSError
                raise ValueError(f"{name} lies outside the file")
            with archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # `zipfile` compares a member's checksum only at its end
                    raise ValueError(f"{name} is longer than its header says")
            yield name.removesuffix(".npy"), array


def checksum(path: Path) -> int:
    """The CRC-32 of a file's names and of its arrays' own checksums, which `each_array` verifies."""
    with zipfile.ZipFile(path) as archive:
        members = sorted(f"{member.filename} {member.CRC}" for member in archive.infolist())
    return zlib.crc32("\n".join(members).encode())
