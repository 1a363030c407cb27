"""JSON that any parser accepts."""

import json
import math
from typing import Any


def to_json(value: Any) -> str:
    """One line. JSON has no NaN or infinity, so they become null."""
    return json.dumps(_finite(value), allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
