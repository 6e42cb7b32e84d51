"""The `patchwell` command. The modules, in reading order:

- `commands` has a function for each subcommand, and `main`.
- `flags` gives `prepare` a flag for each option.
- `running` does the long jobs under a progress bar, directly or as a Prefect flow.
- `demo` goes through the whole job on the tomograms that `simulation` makes.
- `compiling` fills the cache of machine code, by running small jobs.
"""

from patchwell_flows.cli.commands import app, main

__all__ = ["app", "main"]
