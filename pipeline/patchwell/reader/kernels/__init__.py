"""The reader's compiled loops.

In reading order:

- `gather`: from shards' chunks to a batch, in one pass through memory.
- `filling`: converting a few rows of one plane. `slabs`: flipping, transposing and writing them.
- `variants`: how those two are compiled for each type. `casts`: those that change a number's type, also to half
  precision. `vectors`: the instructions that they are built from.
- `chunks`: finding the chunks that boxes touch, and decompressing them.
- `rows`: reading a box from an uncompressed source that can't stay mapped.
- `counting`: the counts behind the patch index.

The loops are shaped so that they vectorise, so run the streaming benchmark after any change to them.
"""
