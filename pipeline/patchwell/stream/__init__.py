"""Serving a prepared dataset: items, patches, bags and batches.

A sample is a pure function of the seed, the epoch and its number, so no state passes between threads, workers or ranks.

- `dataset` is the front door, and turns arguments into the rest. Its `base_dataset` holds some of a version's items,
  which `selecting` describes.
- `patches` and `bags` are what a trainer iterates over.
- `batching` makes any batch of any epoch: `sampling` says where its patches lie, and `loading` reads them, with their
  `normalisation`, `augmentation` and `targets`.
- `items` reads one item.
- `preprocessing` is what ships with a model, and `likeness` serves a test set as that says.
- `drawing` prepares items and samples to be drawn.
"""
