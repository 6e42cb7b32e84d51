"""Describing a file's array as plain data, from which it can be read again without its format's reader.

A description holds names and numbers only, so a stored one can't make anything run. In reading order:

- `trees`: the views that lie between an item and the arrays in its files.
- `describing` makes the description of one file's array, and `restoring` makes an array from it.
- `zarr_chunks`: reading a zarr array chunk by chunk.
"""
