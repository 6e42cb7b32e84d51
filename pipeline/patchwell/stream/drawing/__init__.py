"""Handing items and samples to `report`, which draws them.

- `scenes`: items and samples as scenes to draw.
- `report_pictures`: the pictures of the page that `patchwell report` writes.
"""
