"""The page only imports the interface."""


def write_inputs():
    """It needs no files."""
