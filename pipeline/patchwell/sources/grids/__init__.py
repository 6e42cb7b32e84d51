"""Showing an item on another grid than that of its file.

In reading order:

- `orientation`: turning one array to lie on another's voxels.
- `regridding`: working out the grid that `crop`, `orient`, `resample` and `resize` ask for.
- `resampling`: reading an item on another grid.
- `filters`: the weights and the loops of that.
- `placing`: showing a mask on its item's grid.
"""
