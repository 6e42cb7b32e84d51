"""The four stages in order."""

from collections.abc import Callable
from dataclasses import dataclass

from patchwell.build.convert import Converted, convert
from patchwell.build.index import index
from patchwell.build.plan import Plan, plan
from patchwell.build.publish import Outcome, publish
from patchwell.build.workers import Progress
from patchwell.options import Options
from patchwell.paths import StrPath
from patchwell.store.patch_index import VoxelIndex
from patchwell.store.root import sole_writer


@dataclass(frozen=True)
class Stages:
    """The flow swaps in these same functions as Prefect tasks."""

    plan: Callable[[StrPath, StrPath, Options], Plan] = plan
    convert: Callable[[Plan, Progress | None], Converted] = convert
    index: Callable[[Plan, Converted, Progress | None], VoxelIndex] = index
    publish: Callable[[Plan, Converted, VoxelIndex], Outcome] = publish

    def run(self, source: StrPath, output: StrPath, options: Options, progress: Progress | None = None) -> Outcome:
        # Planning comes before the lock, so that a run with nothing to use leaves no folder behind.
        planned = self.plan(source, output, options)
        planned.space.check(planned.output)
        with sole_writer(planned.output, planned.replaces):
            converted = self.convert(planned, progress)
            return self.publish(planned, converted, self.index(planned, converted, progress))
