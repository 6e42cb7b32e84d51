"""Parts: the folders that hold a dataset's voxels. Each is written once and never changes.

A part is either an image, which holds one large item, or a pack, which holds many small ones. Both kinds store the
same record of each item, and keep their voxels in shard files. In reading order:

- `item_record`: what is recorded of each item. A new per-item field is added there. `item_fields` reads them.
- `encoding`: what the stored numbers mean. `code_table` says the same of a mask that isn't plain class ids.
- `storage`: the type, shape and compression of a part's chunks.
- `layout`: how a large item is cut into shards and chunks.
- `shards` writes one shard file, and `shard_files` reads one.
- `folders`: how parts are named and listed.
- `part`: what images and packs have in common.
- `image` and `pack`: the two kinds of part, each with its reader and its writer.
- `linked`: the same two without voxels, which `store.links` finds in the sources.
- `ome`: the metadata that lets viewers open an image.
"""
