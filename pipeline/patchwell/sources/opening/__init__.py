"""From the files that were found to their items, reading headers only.

In reading order:

- `files`: the way in. It opens the files of every format but DICOM.
- `dicom_folders`: DICOM files, which make sense only together.
- `collector`: makes a `Source` of each item in a header, and keeps what there is to say about the files.
"""
