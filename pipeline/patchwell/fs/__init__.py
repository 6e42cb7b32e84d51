"""Bytes on a disk or at a URL, and everything that depends on the platform.

A `Location` is a `pathlib.Path` or a `Url`. Both answer the same questions, such as `is_dir`, `stat` and `open`, and
that is how sources are read. Datasets are read and written through `files`, which picks the backend for a location.

In reading order:

- `paths`: locations, from the text that users give.
- `url`: the `Url` class, which remembers listings while a run is planned.
- `credentials`: refusing URLs that hold a secret.
- `failures`: how the errors of disks and network clients become Patchwell's.
- `retrying`: repeating a request after a passing fault.
- `files`: listing, reading, writing and removing, wherever the files are.
- `backend`, `local` and `remote`: the interface behind `files`, for a disk and for fsspec.
- `ranges`: a remote file that reads like a local one, in bounded memory.
- `s3_ranges`: a short cut for reading many ranges of S3 objects.
- `text`: tables and recipes as text.
- `fingerprint`: telling whether a source has changed.
- `open_files` and `mapping`: descriptors, file locks and memory mappings, within the process's limits.
- `system`: what differs between Linux, macOS and Windows.
"""
