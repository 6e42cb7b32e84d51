"""From the files that were found to their items, reading headers only.

In reading order:

- `files`: the way in. It opens the files of every format but DICOM.
- `stored_apart`: slides and OME-TIFF sets that a dataset already holds in pieces.
- `dicom_folders`: DICOM files, which make sense only together.
- `dicom_studies`: the series of a study as the channels of one item.
- `listed`: items whose files are named one by one, and may lie in several folders.
- `collector`: makes a `Source` of each item in a header, and keeps what there is to say about the files.
"""
