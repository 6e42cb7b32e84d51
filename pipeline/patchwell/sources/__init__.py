"""From the files under a SOURCE to items, each of which can be read a box at a time as (c, z, y, x).

In reading order:

- `layouts`: downloads whose folders and options are known. `downloads` sorts out those that need it file by file.
- `searching`: finding the input files.
- `opening`: reading their headers, and making a `Source` of each item.
- `axes`: what each axis of a file's array means.
- `levels`: items that are read at a coarser level of their pyramid.
- `stacks`: joining files that each hold a slice or a channel.
- `pictures`: what concerns all the pictures of a dataset together.
- `channel_choice`: choosing and ordering an item's channels.
- `source`: one item, and reading its voxels.
- `whole_items`: reading many small items, and the rows of a stack together.
- `watching`: telling whether a file changed while it was read.
- `grids`: cropping, orienting and resampling an item, and laying a mask on it.
"""
