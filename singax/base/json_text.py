"""Strict JSON output, without the ``NaN`` and ``Infinity`` that many parsers reject."""

import json
import math
from typing import Any


def to_json(value: Any) -> str:
    """Serialize ``value`` as one line of JSON, with null in place of NaN and infinity."""
    return json.dumps(_finite(value), allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
