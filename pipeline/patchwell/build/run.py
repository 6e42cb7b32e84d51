"""The four stages in order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from patchwell.build.convert import convert
from patchwell.build.index import index
from patchwell.build.plan import Plan, plan
from patchwell.build.publish import Outcome, publish
from patchwell.build.workers import Progress
from patchwell.options import Options
from patchwell.paths import StrPath
from patchwell.store.parts import Part
from patchwell.store.patch_index import ItemIndex
from patchwell.store.root import sole_writer


@dataclass(frozen=True)
class Stages:
    """The flow swaps in these same functions as Prefect tasks."""

    plan: Callable[[StrPath, StrPath, Options], Plan] = plan
    convert: Callable[[Plan, Progress | None], dict[str, Part]] = convert
    index: Callable[[Plan, Mapping[str, Part], Progress | None], dict[str, ItemIndex]] = index
    publish: Callable[[Plan, Mapping[str, Part], Mapping[str, ItemIndex]], Outcome] = publish

    def run(self, source: StrPath, output: StrPath, options: Options, progress: Progress | None = None) -> Outcome:
        # Planning comes before the lock, so that bad input leaves no folder behind.
        planned = self.plan(source, output, options)
        with sole_writer(planned.output, planned.previous.name if planned.previous else None):
            parts = self.convert(planned, progress)
            return self.publish(planned, parts, self.index(planned, parts, progress))
