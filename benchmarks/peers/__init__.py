"""Patchwell beside its peers. Run it with `python -m peers` in `benchmarks/`."""
