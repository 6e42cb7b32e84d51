"""From stored chunks to arrays. The store opens the shards, and this package takes boxes of voxels from them.

In reading order:

- `voxel_reader`: the way in. It keeps shards open, and sends each box down one of its paths.
- `output_buffer`: where the voxels of a batch are written, flipped and turned.
- `read_requests`: the fast path, which reads uncompressed local shards in one compiled call.
  `request_ranges` lists the bytes that it will read. `stacks` plans a batch of like items at once.
- `decoding`: the path for compressed chunks and remote shards. `pictures` is that for picture files.
- `fetching`, `cache` and `shard_copy`: ranges of remote shards, and the local files that keep them.
- `linked_reading`: the path for voxels that were left in their sources. `plain_files` reads the uncompressed ones.
- `kernels`: the compiled loops.
- `indexing`: counting foreground and classes in each patch of a grid. It reads through `index_readers`.
- `stored_boxes`: whole chunks as they are stored, for a pass that needs no kernel.
- `verification`: checking every stored byte against its checksum.
"""
