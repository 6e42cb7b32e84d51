"""The options that a schedule sets, and the warning for a run by hand that goes by them."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from patchwell.config.options import Options, given_names, parse_options
from patchwell.core.messages import warn
from patchwell.core.units import parse_seconds
from patchwell.errors import PatchwellError
from patchwell.fs.paths import StrPath, located
from patchwell.store.versions import Version

# On a schedule, nobody is there to remove a bad file, or to know when a copy has ended.
_SCHEDULE_DEFAULTS = {"on_error": "skip", "settle": "5min"}


def with_schedule_defaults(options: Options) -> Options:
    """Add the defaults of an unattended run, where `options` doesn't say otherwise."""
    return parse_options(_SCHEDULE_DEFAULTS | options.model_dump(exclude_unset=True))


def warn_of_stored_leniency(dataset: StrPath, given: Options) -> None:
    """Warn if a run will leave files out only because of the options that the dataset has stored.

    This comes before the run, since those options may be the reason that it fails.
    """
    # There may be no dataset yet. If there is a bad one, the run will say what is wrong with it.
    with suppress(PatchwellError):
        stored = Version(located(dataset)).options
        inherited = {name: value for name, value in stored.items() if name not in given_names(given)}
        warn_of_leniency(inherited, origin="the dataset's last run")


def warn_of_leniency(inherited: Mapping[str, Any], origin: str) -> None:
    """Warn if these options, which a run has from `origin` and not from its user, let it leave files out."""
    effects = []
    cures = []
    if inherited.get("on_error") == "skip":
        effects.append("on_error=skip, so bad files are left out")
        cures.append("on_error=fail")
    if parse_seconds(inherited.get("settle") or "0") > 0:
        effects.append(f"settle={inherited['settle']}, so newer files wait")
        cures.append("settle=0")
    if effects:
        warn(f"Inherited from {origin}: {', and '.join(effects)}. To overrule that, give {' and '.join(cures)}.")
