"""Making a dataset: plan, convert, index, publish."""
