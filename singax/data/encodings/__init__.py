"""Encodings: how a field's raw values become the numbers of a batch, and back.

An encoding is fitted on the training rows and stored in the run's `Schema`. The same one then
prepares validation, test and prediction data, whichever kind of file they come from. Its ``kind``
and its field names are keys of the stored schema, so they cannot be renamed.
"""
