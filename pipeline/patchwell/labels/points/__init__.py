"""Reading lists of points, and putting them on their items' voxels.

In reading order:

- `point_list` has the options for reading points, and what every format is read into.
- `formats` has a reader for each file format. They share `rotations` and `other_columns`.
- `placement` moves one file's points for one item onto that item's voxels.
- `stated_sizes` applies the pixel size that a file or its folder states.
- `misplacement` notices a wrong unit, binning or order.
- `matching` finds the items and classes that one file's points belong to. `owners` reads its path, and
  `numbering` helps with lists that only number their items.
- `discovery` does that for every file in a folder.
- `item_points` gives the classes their ids. Its `read_points` is the way in.
- `writers` has a writer for each format that points are handed on in.
"""
