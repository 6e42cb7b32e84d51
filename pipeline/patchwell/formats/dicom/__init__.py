"""DICOM, in which a volume is usually many files.

In reading order:

- `files`: the tags and the pixels of one file.
- `tags`: looking up a frame's tags, and those that tell acquisitions apart.
- `slices`: what the tags say about each frame.
- `mosaics`: Siemens' sheets of slices.
- `sorting`: sorting the files of a folder into series, and telling scouts and screen captures.
- `repeats`: telling apart the acquisitions of one series.
- `series`: describing a series as volumes.
"""
