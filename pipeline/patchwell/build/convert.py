"""Stage 2: turn each new or changed source into a finished part."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.build.downcast import candidates, encode_shard
from patchwell.build.plan import Job, Plan, raise_faults
from patchwell.build.survey import Survey, merge_surveys, sample_centres, survey_shard
from patchwell.build.workers import Meter, Progress, Workers, start_workers
from patchwell.errors import SourceError
from patchwell.quantiles import Floats, Quantiles
from patchwell.stats import Moments
from patchwell.store.encoding import Encoding
from patchwell.store.parts import Part, finish_part, new_part_name, remove_unfinished_parts
from patchwell.store.shards import ShardRecord

_USUAL_PASSES = 2
# Further from the median than this many std, the centre costs the histogram its precision.
_CENTRE_REACH = 4
_FLOAT32 = np.finfo(np.float32)
# How much worse than `max_error` the bulk of the values may fare, measured against its own spread.
_BULK_ALLOWANCE = 10
_OUTLIER_DOMINANCE = 10


def convert(plan: Plan, progress: Progress | None = None) -> dict[str, Part]:
    """The part of every item, by id. The caller holds the dataset's lock.

    A bad source doesn't stop the others: their parts stay for the next run to adopt.
    """
    work = _USUAL_PASSES * sum(job.blocks.layout.voxels for job in plan.jobs)
    try:
        with start_workers(plan.threads, Meter("Converting", work, progress)) as workers:
            outcomes = workers.each_item(partial(_attempt, plan, workers), plan.jobs)
    finally:
        remove_unfinished_parts(plan.output)
    raise_faults([*(outcome for outcome in outcomes if isinstance(outcome, str)), *_changed_files(plan)])
    made = zip(plan.jobs, outcomes, strict=True)
    return {**plan.finished, **{job.blocks.source.id: part for job, part in made if isinstance(part, Part)}}


def _changed_files(plan: Plan) -> Iterator[str]:
    """A part made from a changing file is never adopted either, as its fingerprint has gone."""
    for source in {job.blocks.source.file: job.blocks.source for job in plan.jobs}.values():
        if source.has_changed():
            yield f"{source.file.path}: it changed while it was being converted; run again once it is complete"


def _attempt(plan: Plan, workers: Workers, job: Job) -> Part | str:
    try:
        return _Conversion(plan, workers, job).run()
    except SourceError as error:
        return str(error)


class _Conversion:
    def __init__(self, plan: Plan, workers: Workers, job: Job) -> None:
        self.root, self.options, self.workers, self.job = plan.output, plan.options, workers, job
        self.blocks, self.source = job.blocks, job.blocks.source
        self.name = new_part_name(self.source.id, job.key)
        self.passes = 0

    def run(self) -> Part:
        surveys, quantiles = self._survey(self.workers.once(partial(sample_centres, self.blocks)))
        if self.options.clip:
            bounds = np.array([channel.percentile(self.options.clip) for channel in quantiles])
            self.blocks = replace(self.blocks, bounds=_as_type(bounds, self.source.dtype))
            surveys, quantiles = self._survey(list(map(_median, surveys, quantiles)))
        moments = self._moments(surveys)
        core = np.array([channel.core_std() for channel in quantiles])
        # Where nearly all values are equal, the rest are the signal, not outliers.
        spread = np.where(core > 0, core, moments.std)
        # Fill values or hot pixels beyond 0.1% inflate the core's std too, and would pass a flattened signal.
        strict_spread = np.minimum(spread, [_BULK_ALLOWANCE * channel.bulk_std() for channel in quantiles])
        encoding, shards, error = self._encode(surveys, moments, spread, strict_spread)
        part = Part(
            self.name,
            self.job.recipe,
            self.source.size,
            self.source.geometry,
            self.blocks.layout,
            encoding,
            error,
            moments,
            shards,
            tuple(self._notes(moments, spread, encoding)),
        )
        finish_part(self.root, self.source.id, part, [channel.thinned() for channel in quantiles])
        return part

    def _survey(self, centres: list[float]) -> tuple[list[Survey], list[Quantiles]]:
        for _ in range(3):
            task = self._next_pass(partial(survey_shard, self.blocks, centres))
            surveys = self.workers.merged(task, self.blocks.layout.shards, merge_surveys)
            if not all(survey.count for survey in surveys):
                raise self._fault("it holds nothing but NaN or infinity")
            peaks = [max(-survey.low, survey.high) for survey in surveys]
            if any(peak and not float(_FLOAT32.tiny) <= peak <= float(_FLOAT32.max) for peak in peaks):
                raise self._fault("it holds values beyond the range of float32, in which items are streamed")
            quantiles = [survey.quantiles() for survey in surveys]
            medians = list(map(_median, surveys, quantiles))
            reaches = [_CENTRE_REACH * channel.core_std() for channel in quantiles]
            if (np.abs(np.subtract(medians, centres)) <= reaches).all():
                break
            centres = medians  # The sample misled, as one from a masked region does.
        return surveys, quantiles

    def _encode(
        self, surveys: list[Survey], moments: Moments, spread: Floats, strict_spread: Floats
    ) -> tuple[Encoding, tuple[ShardRecord, ...], float]:
        """Write the first candidate whose measured error is allowed."""
        dtype, max_error = self.options.dtype, self.options.max_error
        cause = f"dtype={dtype} can't hold its NaN or infinite values; use dtype=auto"
        for encoding in candidates(
            self.source.dtype, dtype, surveys, not moments.non_finite.any(), max_error * strict_spread
        ):
            task = self._next_pass(partial(encode_shard, self.root, self.name, self.blocks, encoding))
            shards, squared_errors = zip(*self.workers.each_shard(task, self.blocks.layout.shards), strict=True)
            rms = np.sqrt(sum(squared_errors) / moments.count)
            with np.errstate(divide="ignore", invalid="ignore"):
                error = float(np.where(rms > 0, rms / spread, 0.0).max())
            if error <= max_error:
                return encoding, shards, error
            cause = (
                f"dtype={dtype} would give an error of {error:.2g} std, over max_error={max_error:g}; "
                "raise `max_error`, `clip` the outliers or use dtype=auto"
            )
        raise self._fault(cause)

    def _next_pass(self, task: Callable[[int], Any]) -> Callable[[int], Any]:
        self.passes += 1
        if self.passes > _USUAL_PASSES:
            self.workers.meter.add(total=self.blocks.layout.voxels)
        return task

    def _moments(self, surveys: list[Survey]) -> Moments:
        count = np.array([survey.count for survey in surveys], np.int64)
        mean, std, low, high = np.array([(one.mean, one.std, one.low, one.high) for one in surveys]).T
        return Moments(count, self.blocks.layout.voxels - count, mean, std, low, high)

    def _notes(self, moments: Moments, spread: Floats, encoding: Encoding) -> Iterator[str]:
        stayed_wide = encoding.dtype in (np.float32, np.float64) and self.options.dtype == "auto"
        if moments.non_finite.any():
            yield "its NaN or infinite values need a float type, are left out of statistics and stream as 0"
        elif stayed_wide and self.options.max_error:
            yield f"stored as {encoding.dtype}, since 16 bits would lose too much; `clip` cuts off outliers"
        if (moments.std > _OUTLIER_DOMINANCE * spread).any():
            yield "outliers dominate the std, so normalising leaves the other values tiny; `clip` cuts them off"
        if (moments.min == moments.max).all():
            yield "every voxel has the same value"

    def _fault(self, cause: str) -> SourceError:
        row = "" if self.source.id == self.source.file.id else f" ({self.source.id})"
        return SourceError(f"{self.source.file.path}{row}: {cause}")


def _median(survey: Survey, quantiles: Quantiles) -> float:
    """Rounded for whole numbers, whose distances from it are then exact."""
    median = float(quantiles.percentile(50))
    return float(round(median)) if survey.whole else median


def _as_type(values: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "f":
        return values.astype(dtype)
    # float64 rounds the largest 64-bit integers up and out of range.
    return np.array([[min(round(value), np.iinfo(dtype).max) for value in row] for row in values.tolist()], dtype)
