"""The on-disk format (docs/reference/store-format.md), and the only code that knows it.

A dataset is a root that names one current version. A version is a set of tables, which say in which part the voxels
of each item lie. Parts and versions never change once they are finished.

In reading order:

- `records` and `arrays`: zarr groups and small zarr arrays, each with a checksum.
- `forms`: what stored attributes and columns must look like.
- `parts`: the folders that hold voxels.
- `links`: how a part that holds no voxels leads to those in its sources.
- `locations`: which part, and which row of it, holds each item.
- `percentiles`: the quantiles of many items together.
- `tables`: the tables of a version.
- `locks` and `root`: the one writer, and the pointer to the current version.
- `versions`, `publishing` and `pruning`: reading, writing and deleting a version.
- `last_run`: the inputs that the current version was last found up to date with.
- `repair`: writing a lost root anew.
"""
