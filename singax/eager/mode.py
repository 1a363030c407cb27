"""The two switches that every operation reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from singax.eager.trace.capture import Capture

training = False
"""Whether operations are recorded, and layers are in their training phase."""
capture: "Capture | None" = None
"""While `trace` runs a model, what turns its operations into nodes."""


@contextmanager
def set_to(train: bool, capturing: "Capture | None") -> Iterator[None]:
    global training, capture
    before = training, capture
    training, capture = train, capturing
    try:
        yield
    finally:
        training, capture = before
