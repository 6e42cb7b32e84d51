"""Which items are served, and on what grid.

In reading order:

- `selection`: some items of one version.
- `respacing`: serving them at another voxel size.
- `patch_index`: what each patch of a grid holds.
"""
