"""The volume formats of medical imaging, other than DICOM.

- `nifti`, `analyze`: NIfTI in one file; and Analyze and NIfTI as a pair of .hdr and .img.
- `mgh`: FreeSurfer's volumes.
- `nrrd`, `metaimage`: a header of text, with the voxels behind it or in other files.
- `voxel_files`: finding the voxels that such a header describes.
- `nrrd_writing`: NRRD's writer.
"""
