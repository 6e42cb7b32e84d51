"""The building blocks from which the readers make arrays that can be read a region at a time.

In reading order:

- `regions`: a region is a slice for each axis, and can be cut into pieces.
- `compressed`: files that can only be read from their start.
- `raw`: an array that lies in a file in C order.
- `text`: an array that is written out as text.
- `views`: arrays that rescale, reorient or stack other arrays.
"""
