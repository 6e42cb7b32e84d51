"""A module for each page that needs one, such as `i_have_relion` for docs/i-have/relion.md.

`write_inputs()` puts simulated files into the current folder, in place of the usual ones. `check(names)` is given what
the page's code defined, and tests its results. A module may have either or both.
"""
