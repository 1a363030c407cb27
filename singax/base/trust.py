"""Whether the user has vouched for the job file, with ``singax --trust``."""

_trusted = False


def set_trust(trusted: bool) -> None:
    global _trusted
    _trusted = trusted


def is_trusted() -> bool:
    return _trusted
