"""The version of singax."""

__version__ = "0.1.0"
