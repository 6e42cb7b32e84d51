"""The engine behind `Patches`, `Bags` and the adapters. It makes any batch of any epoch.

In reading order:

- `epoch`: the place in a run, and how an epoch's samples are dealt to ranks and steps.
- `batch_source`: what every source of batches can do, and the source of patches.
- `whole_items`: the base of sources that take each item once.
- `bag_source`: the source of bags.
- `mixture`: one source made of several.
- `model_arguments`: from a batch to the `(x, y, sample_weight)` of Keras.
"""
