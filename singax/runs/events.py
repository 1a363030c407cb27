"""Writing scalars to TensorBoard event files.

The libraries that write these take seconds to import, or bring gRPC and a web server along. The
format is four protobuf fields in checksummed records; the tests read it back with TensorBoard.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c
import numpy as np

# Field numbers of TensorFlow's `Event` message, and a `SessionLog` with the status START.
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_SESSION_START = b"\x08\x01"


class EventWriter:
    """Writes a new TensorBoard event file, which overrides earlier files from ``first_step`` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}.singax").open("ab", 0)
        self._write(0, _field(_FILE_VERSION, b"brain.Event:2"))
        self._write(first_step, _field(_SESSION_LOG, _SESSION_START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        summary = b"".join(
            _field(1, _field(1, tag.encode()) + b"\x15" + np.float32(value).astype("<f4").tobytes())
            for tag, value in values.items()
        )
        self._write(step, _field(_SUMMARY, summary))

    def close(self) -> None:
        self._file.close()

    def _write(self, step: int, content: bytes) -> None:
        event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
        self._file.write(_with_crc(struct.pack("<Q", len(event))) + _with_crc(event))


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    """Encode a length-delimited protobuf field."""
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _with_crc(content: bytes) -> bytes:
    """Append the masked CRC-32C that the TFRecord format requires."""
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
