"""Measuring an item's values: the first pass of a conversion, from which its stored type is chosen.

In reading order:

- `measure`: the one `measure` function, and the `Measurement` that it gives for any item.
- `whole`: the values of small items, which are held in memory and sorted, so that their statistics are exact.
- `runs`: the compiled loops over those sorted values, which take many items in one call.
- `sharded`: the values of a large item, which are read shard by shard into sums and a histogram.
- `pack_histogram`: the distribution of all the values in a pack.
"""
