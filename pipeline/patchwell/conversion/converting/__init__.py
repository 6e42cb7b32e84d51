"""The second stage of a run: putting each new or changed source into a finished part.

Whether an item is small or large is settled once, when it is given to a job. In reading order:

- `convert`: the stage itself, which runs the jobs and finds where every item now lies.
- `jobs`: cuts the work into jobs, each of one large item or of many small ones.
- `images`: what is done to every image of any size. It is measured, downcast and recorded.
- `downcast`: chooses the stored type, and encodes values in it.
- `small_items`: reads items whole, and writes them into packs.
- `large_items`: writes an item into a part of its own, shard by shard. `blocks` reads its source within `memory`.
- `linking`: records where voxels lie in their sources, for `copy=False`.
- `pyramids`: adds coarser levels to a stored image or mask.
- `mask_mapping` gives every mask value a class id, and `masks` does the work on one mask.
- `index_size`: refuses masks whose index won't fit in `memory`, before anything is written.
- `scratch` and `decompression`: unpack compressed sources, so that they can be read out of order.
- `compaction`: rewrites the packs that updates have left mostly unused.
"""
