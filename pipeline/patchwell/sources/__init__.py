"""Finding input files and reading them in blocks, one module a format."""
