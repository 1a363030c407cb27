"""Readers of file formats, which turn bytes into tables, arrays, images and records.

A reader knows nothing of jobs. The sources call these, as does prediction from a file.
"""
