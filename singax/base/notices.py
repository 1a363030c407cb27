"""Messages that are not printed as warnings, but that ``--json`` lists among its ``warnings``."""

import logging
from collections.abc import Iterable

log = logging.getLogger("singax")


def note(message: str) -> None:
    """Tell the user of a guess, or of a setting that has no effect."""
    log.info("note: %s", message, extra={"listed": message})


def already_shown(messages: Iterable[str]) -> None:
    """Have messages listed that were printed another way, such as by a child process."""
    for message in messages:
        log.info("%s", message, extra={"listed": message, "shown": True})
