"""Links: how a part that holds no voxels leads to those in its items' sources. In reading order:

- `blocks`: the pieces in which a source is checked and cached.
- `linked_file`: the array of one file, which gives the values that were measured or else an error.
- `table`: the columns in which a part keeps its links, and what they are read back as.
"""
