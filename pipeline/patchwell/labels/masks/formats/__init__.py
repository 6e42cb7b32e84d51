"""Masks as they are published: one module for each format. All of them end as named `layers`.

In reading order:

- `drawing` draws shapes a block at a time, so that no mask is ever held whole. `coarsening` moves them to a `level`.
- `collecting` finds the item that an annotation is about, and gathers each item's shapes.
- `run_lengths`, `coco`, `labelme` and `geojson` read shapes from text.
- `dicom_pairing` finds the series and the slices that a DICOM object refers to. `dicom_seg` and `rtstruct` read them.
- `slicer`, `ome_labels` and `copick` name the classes of masks that are ordinary arrays.
- `registry` tells the formats apart.
"""
