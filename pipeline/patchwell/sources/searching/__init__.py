"""Which files under a SOURCE are its inputs.

In reading order:

- `discovery`: listing a file, a folder or a glob, on a disk or at a URL.
- `detached`: files that only hold the voxels of a header beside them.
- `newer_formats`: files that an older release passed over.
- `settling`: holding back files that may still be being written.
"""
