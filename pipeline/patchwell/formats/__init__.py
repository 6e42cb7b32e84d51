"""Image file formats: one module or package for each, with its reader and, where there is one, its writer.

A reader looks at a file's header only. It hands over an array that can be read a region at a time, in the file's own
axis order. `sources` then decides what the axes mean and which items the array holds.

In reading order:

- `header`: what a reader hands over.
- `image_format`: what a format is, whether built in or a plugin's.
- `writing`: what a writer is.
- `registry`: which format a file is of, and errors that name the file.
- `signatures`: telling a format by its first bytes.
- `plugins`: the formats of other packages.
- `mrc`, `em`, `npy`, `hdf5`, `picture`, `tiff`, `zarr`, `dicom`, `medical`, `microscopy`: the formats.
- `picture_decoding`: the part of `picture` that streaming needs too.
- `arrays`: the building blocks that the readers share.
- `in_place`: describing an array so that a dataset without voxels of its own can read it where it lies.
"""
