"""From the files under a SOURCE to items, each of which can be read a box at a time as (c, z, y, x).

In reading order:

- `layouts`: downloads whose folders and options are known. `downloads` sorts out those that need it file by file.
- `discovery`: finding the input files. `detached` knows those that only hold a header's voxels, and `newer_formats`
  those that an older release passed over.
- `settling`: holding back files that may still be being written.
- `opening`: reading their headers, and making a `Source` of each item.
- `axes`: what each axis of a file's array means.
- `levels`: the levels of a source's own pyramid, and items that are read at one of them.
- `stacks`: joining files that each hold a slice or a channel.
- `pictures`: what concerns all the pictures of a dataset together.
- `channel_choice`: choosing and ordering an item's channels.
- `source`: one item, and reading its voxels.
- `whole_items`: reading many small items, and the rows of a stack together.
- `watching`: telling whether a file changed while it was read.
- `orientation`: turning one array to lie on another's voxels.
- `regridding`: working out the grid that `crop`, `orient`, `resample` and `resize` ask for.
- `resampling`: reading an item on another grid.
- `filters`: the weights and the loops of that.
- `placing`: showing a mask on its item's grid.
"""
