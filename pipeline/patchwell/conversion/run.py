"""A run: the four stages in order, under the dataset's lock."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import tenacity

from patchwell.config.options import Options
from patchwell.config.sources import Sources, locate
from patchwell.conversion.converting.convert import Converted, convert
from patchwell.conversion.index import index
from patchwell.conversion.planning.plan import Plan, plan
from patchwell.conversion.publish import Outcome, publish
from patchwell.conversion.unchanged import if_unchanged, remember, survey
from patchwell.core.messages import warn
from patchwell.core.progress import ProgressCallback
from patchwell.core.units import parse_seconds
from patchwell.errors import DatasetError, PatchwellError, SourceError
from patchwell.fs.paths import StrPath
from patchwell.store.pruning import prune_dataset
from patchwell.store.root import current_version, is_dataset, sole_writer
from patchwell.store.tables.patch_index import VoxelIndex

# The wait before each further attempt. An attempt costs little, since it adopts all that the last one finished.
_RETRY_SECONDS = (2.0, 10.0, 30.0)


@dataclass(frozen=True)
class Stages:
    """The four stages of a run. The flow swaps in these same functions as Prefect tasks.

    Example:
        >>> outcome = Stages().run("tomograms/", "tomograms.zarr", Options(patch=64))
        >>> print(outcome.version.name, outcome.converted)
    """

    plan: Callable[[Sources, StrPath, Options], Plan] = plan
    convert: Callable[[Plan, ProgressCallback | None], Converted] = convert
    index: Callable[[Plan, Converted, ProgressCallback | None], VoxelIndex] = index
    publish: Callable[[Plan, Converted, VoxelIndex], Outcome] = publish

    def run(
        self, source: Sources, output: StrPath, options: Options, progress: ProgressCallback | None = None
    ) -> Outcome:
        """Make or update a dataset, and prune its old versions.

        The run is tried again after a fault of a disk or a network, but not after bad data.

        Args:
            source: The file, folder, glob or URL to convert, or a list of sources.
            output: The dataset to make or update.
            options: The options that the user gave.
            progress: A function that is told of the work done. An exception that it raises stops the run.

        Returns:
            The dataset's current version, and what the run has to tell.

        Raises:
            OptionError: If the options are at odds with each other or with the data.
            SourceError: If an input is bad and may not be skipped, or no input can be used.
            DatasetError: If the dataset can't be written. It is a `BusyError` if another run is writing it.
        """
        waits = (*_RETRY_SECONDS, 0.0)
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, PatchwellError) and error.passing),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, waits)),
            stop=tenacity.stop_after_attempt(len(waits)),
            before_sleep=_warn_of_retry,
            reraise=True,
        )
        for attempt in attempts:
            with attempt:
                is_last = attempt.retry_state.attempt_number == len(waits)
                return self._attempt(source, output, options, progress, is_last=is_last)
        raise AssertionError("the last attempt returns or raises")

    def _attempt(
        self, source: Sources, output: StrPath, options: Options, progress: ProgressCallback | None, *, is_last: bool
    ) -> Outcome:
        root = locate(output, "OUTPUT")
        with ExitStack() as lock:
            # The plan counts on parts that another run could prune. But a new dataset is claimed only once there
            # is something to put in it, so that a run with nothing to use leaves no folder behind.
            existed = is_dataset(root)
            if existed:
                lock.enter_context(sole_writer(root, current_version(root)))
            inputs = survey(source, root, options)
            outcome = if_unchanged(root, inputs.digest) if inputs and existed else None
            if inputs and outcome:
                return _pruned(outcome, inputs.options, spare_unpublished=False)

            planned = self.plan(source, output, options)
            planned.space.check(planned.output)
            if not existed:
                lock.enter_context(sole_writer(planned.output, planned.replaces))

            converted = self.convert(planned, progress)
            # An input that may be readable in a moment is skipped only when no attempt is left.
            for fault in converted.faults:
                if fault.passing and not is_last:
                    raise SourceError(fault.message, passing=True)
            voxel_index = self.index(planned, converted, progress)
            outcome = self.publish(planned, converted, voxel_index)
            if inputs and not converted.faults:
                remember(inputs.digest, planned, outcome)
            return _pruned(outcome, planned.options, spare_unpublished=bool(converted.faults))


def _warn_of_retry(state: tenacity.RetryCallState) -> None:
    assert state.outcome is not None
    warn(f"Trying again in {state.upcoming_sleep:g} s, after: {state.outcome.exception()}")


def _pruned(outcome: Outcome, options: Options, *, spare_unpublished: bool) -> Outcome:
    """Prune the dataset and add any warnings. The version is out already, so a failure is only a warning too."""
    try:
        notes = prune_dataset(outcome.version, parse_seconds(options.keep), spare_unpublished=spare_unpublished).notes
    except DatasetError as error:
        notes = [f"replaced versions weren't pruned: {error}"]
    return replace(outcome, notes=(*outcome.notes, *notes))
