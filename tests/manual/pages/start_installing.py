"""Installing needs no data."""


def write_inputs():
    pass
