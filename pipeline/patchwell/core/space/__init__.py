"""Where things lie.

- `geometry`: shapes and boxes.
- `transform`: from one grid to another.
- `placement`: where an array lies in its file and in the world.
- `levels`: how a coarser level of a source relates to its full resolution.
- `grid`: the patches that cover an item.
- `points`: an item's points, and the radii of their classes.
"""
