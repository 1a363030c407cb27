"""Reading CSV files as spreadsheets save them, gzipped or not, whole or in chunks.

`dialect` and `head` look at the first rows, `blocks` parses the others, and `reader` settles what
depends on all of them.
"""

from singax.data.readers.delimited.reader import open_delimited, read_delimited

__all__ = ["open_delimited", "read_delimited"]
