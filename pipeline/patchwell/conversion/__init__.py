"""From source files to a published version of a dataset, in four stages.

In reading order:

- `run`: the stages in order, under the dataset's lock, with retries.
- `unchanged`: how a rerun on many files finds that it has nothing to do, before it plans.
- `planning`: stage 1, which decides from headers alone what the dataset will hold.
- `converting`: stage 2, which writes the voxels. It measures them with `statistics`.
- `index`: stage 3, which counts what lies in each patch.
- `publish`: stage 4, which writes the version's tables and makes it the current one.
- `unknown_classes`: the classes that weren't looked for in each item, which stage 4 stores.
- `executors`: the threads or the cluster that stages 2 and 3 run on.
- `input_errors`: how all the bad inputs of a run are reported at once.
- `dry_run`: what a run would do, from its plan alone.
"""
