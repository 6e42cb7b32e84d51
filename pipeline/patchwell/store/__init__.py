"""The on-disk format (docs/format.md), and the only code that knows it."""
