"""Stage 1 of a run: deciding from headers alone what the dataset will hold and what must be converted.

In reading order:

- `plan`: the steps in order, and the `Plan` that the later stages follow.
- `sources` and `stored_sources`: one SOURCE or a list of them, and what the previous version holds of each.
- `settings`: the options that the run goes by.
- `inputs`: opening SOURCE.
- `labelling`: the masks, paired images, points, labels and folds that go with it.
- `alike` and `cropping`: the grid that each item is to have. Only `crop` needs its voxels for that.
- `carry_over`: the items that stay as they are stored, because their source is gone or bad.
- `items`: the run's items, and the keys by which their stored voxels are found.
- `catalogue`: the finished parts that need not be made again.
- `in_place`: the sources that `copy=False` has to refuse.
- `index_grid`: the grid of the patch index.
- `resources`: whether the run fits the machine.
"""
