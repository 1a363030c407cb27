"""The command line: it parses arguments, calls the library and prints.

Commands import the library when they run, so that ``--help`` does not wait for JAX.
"""

from singax.cli.app import main

__all__ = ["main"]
