"""Fetching a file whose checksum is known."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from singax.base.errors import InputError
from singax.base.files import replacing

_TIMEOUT_SECONDS = 15
_MAX_BYTES = 256 << 20


def download(urls: Sequence[str], sha256: str, path: Path, *, hint: str) -> None:
    """Save at ``path`` the first of ``urls`` that answers with the right content."""
    import http.client
    import urllib.request

    failures = []
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(_MAX_BYTES)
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
