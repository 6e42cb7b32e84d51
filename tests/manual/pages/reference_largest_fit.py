"""This page reads no files."""


def write_inputs():
    pass
