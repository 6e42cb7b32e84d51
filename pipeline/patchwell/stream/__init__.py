"""Reading a dataset: items, patches and batches."""
