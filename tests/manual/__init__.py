"""Running the manual as a reader would.

`running` runs a page's blocks. What a page needs beyond the `usual` files is in the module of its name under `pages`.
"""
