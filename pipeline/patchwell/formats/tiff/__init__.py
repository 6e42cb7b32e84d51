"""TIFF: plain, ImageJ, OME, BigTIFF and slides.

In reading order:

- `series`: the reader, which describes each image in a file.
- `slides`: the scans in the files of slide scanners, without their photos.
- `file_sets`: OME-TIFF whose images lie in several files.
- `spacing`: the voxel size in OME or ImageJ metadata.
- `pages`: reading regions of pages that are compressed or scattered.
- `writing`: the writers of ImageJ TIFF and OME-TIFF.
"""
