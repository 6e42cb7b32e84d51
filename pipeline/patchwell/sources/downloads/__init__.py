"""Downloads with a folder for each case, in which images lie among their annotations and much else.

No glob can say which of their files to take, so each is sorted out file by file.

- `cases`: what is taken from a download, and whether the user has said otherwise.
- `portal`: the CryoET Data Portal.
- `medical`: TotalSegmentator and BraTS.
- `nnunet`: what nnU-Net's dataset.json and sidecars say, which may list each case's files.
"""
