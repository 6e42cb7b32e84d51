"""The options that a run goes by: first those given, then those stored, and then those of a known layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from patchwell.config.options import Options, parse_options, with_paths_from
from patchwell.config.sources import OWN_OPTIONS
from patchwell.conversion.planning.stored_sources import StoredSource, shared_options
from patchwell.core.kinds import Kind
from patchwell.errors import OptionError, SourceError
from patchwell.fs.paths import Location
from patchwell.sources.layouts import KnownLayout, known_layout
from patchwell.sources.searching.settling import Settling
from patchwell.store.versions import Version

# If `remove_missing` were inherited, one clean-up would have every later run drop items whenever a mount is lost.
# And clusters come and go.
_NEVER_INHERITED = {"remove_missing", "scheduler"}
# The annotations that a known layout can supply.
_LAYOUT_KINDS = (Kind.MASK, Kind.POINTS, Kind.LABELS)


@dataclass(frozen=True)
class Settings:
    """The options of a run, and where they came from.

    Attributes:
        options: The options that the run goes by.
        to_store: Those that the next run inherits, as plain values.
        layout: The known layout that SOURCE has, if any.
        filled: The options that the layout supplied.
        settling: The test of whether a file is still being written.
        own: Those that one source of a list has to itself, as plain values.
        declined: Those that its layout would set for the whole dataset, which one source of a list may not.
    """

    options: Options
    to_store: dict[str, Any]
    layout: KnownLayout | None
    filled: dict[str, Any]
    settling: Settling
    own: dict[str, Any] = field(default_factory=dict)
    declined: dict[str, Any] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        """What to tell the user about the layout."""
        if not self.layout:
            return []
        note = f"{self.layout.name} layout"
        if self.filled:
            note += f", which sets {_as_flags(self.filled)}"
        if self.declined:
            note += f"; consider {_as_flags(self.declined)} for the whole dataset, which it would set by itself"
        return [note, *(self.layout.download.notes if self.layout.download else ())]


def settle(source: Location, given: Options, stored: StoredSource | None, own: Options | None = None) -> Settings:
    """Combine the given options with those that the dataset has stored and those that the source's layout offers.

    Args:
        source: SOURCE, or one source of a list.
        given: The options that the user gave for the whole dataset.
        stored: What the previous version says of this source.
        own: For one source of a list, the options that were given for it alone. Its own options beat the dataset's.

    Raises:
        OptionError: If the combined options contradict each other.
        SourceError: If the layout's annotations have gone since the last run.
    """
    shared = {**(stored.shared_options if stored else {}), **given.model_dump(exclude_unset=True)}
    own_values = dict(stored.record.options) if stored else {}
    if own is not None:
        own_values |= own.model_dump(mode="json", exclude_unset=True)
    chosen = with_paths_from("", parse_options(shared | own_values), str(source))
    settling = Settling(chosen.settle)

    layout = known_layout(source, chosen, _stored_layout(source, stored))
    layout_options = layout.options if layout else {}
    offered = dict(layout_options)
    if _changes_values(chosen):
        offered.pop("compression", None)
    declined = {}
    if own is not None:
        declined = {name: offered.pop(name) for name in list(offered) if name not in (*OWN_OPTIONS, "radius")}
    options = parse_options(offered | chosen.model_dump(exclude_unset=True))

    if stored and (options.subset or "train") == (stored.options.get("subset") or "train"):
        _check_annotations_stay(source, options, given.model_fields_set | set(own_values), stored)
    _check_consistent(options)
    if own is None:
        _check_mask_options(options, given)

    # A default is stored only where it overrules the layout.
    chosen_names = set(chosen.model_dump(exclude_defaults=True)) | (chosen.model_fields_set & set(layout_options))
    inherited_names = chosen_names - _NEVER_INHERITED
    values = options.model_dump(mode="json")
    return Settings(
        options=options,
        to_store={name: value for name, value in values.items() if name in inherited_names},
        layout=layout,
        filled={name: values[name] for name in offered if name not in chosen_names},
        settling=settling,
        own={name: own_values[name] for name in OWN_OPTIONS if name in own_values},
        declined={name: value for name, value in declined.items() if name not in chosen_names},
    )


def _stored_layout(source: Location, stored: StoredSource | None) -> str | None:
    if stored and (stored.record.layout or stored.record.source == str(source)):
        return stored.record.layout or ""
    return None


def settle_list(given: Options, previous: Version | None) -> Settings:
    """Return the settings that all the sources of a list share. Paths that start with `IN_SOURCE` stay so."""
    named = with_paths_from("", given).model_dump(exclude_unset=True)
    options = parse_options(shared_options(previous, is_list=True) | named)
    _check_consistent(options)
    to_store = options.model_dump(mode="json", exclude_defaults=True, exclude=_NEVER_INHERITED)
    return Settings(options=options, to_store=to_store, layout=None, filled={}, settling=Settling(options.settle))


def with_layout_radii(settings: Settings, of_sources: Sequence[Settings], stored: Mapping[str, str]) -> Settings:
    """Unless `radius` is set, give each class the radius of the first layout that has one, or else its stored one."""
    radii = dict(stored)
    for source_settings in reversed(of_sources):
        radii |= source_settings.filled.get("radius", {})
    if "radius" in settings.options.model_fields_set or not radii:
        return settings
    return replace(settings, options=settings.options.model_copy(update={"radius": radii}), filled={"radius": radii})


def _check_annotations_stay(source: Location, options: Options, named: set[str], stored: StoredSource) -> None:
    """A layout sets its options only while their files are there, so a lost mount would drop annotations unasked."""
    layout = stored.record.layout
    if stored.record.name and not layout:
        return
    origin = f"the {layout} layout" if layout else "its earlier sources"
    for kind in _LAYOUT_KINDS:
        name = kind.option
        if getattr(options, name) is None and name not in named and stored.has(kind):
            raise SourceError(
                f"{source}: the dataset has {name} from {origin}, and they are gone; "
                f"put them back, say where they are with `{name}`, or drop them with {name}=none"
            )


def _check_consistent(options: Options) -> None:
    if options.resample and options.resize:
        raise OptionError("`resample` and `resize` both set the new grid; give one, and reset the other to none")
    if options.keep_aspect and not options.resize:
        raise OptionError("`keep_aspect` says how `resize` fits an item; give `resize` too, or reset `keep_aspect`")
    if not options.copy_voxels:
        _check_voxels_stay(options)
    if options.compression == "source" and _changes_values(options):
        raise OptionError(
            "compression=source keeps each file's bytes, which `channels`, `resample`, `resize`, `crop`, `clip` and "
            "`dtype` would change; use compression=none or zstd"
        )


def _check_voxels_stay(options: Options) -> None:
    """Refuse the options that need voxels to be stored."""
    changing = [name for name in ("resample", "resize", "orient", "crop", "clip") if getattr(options, name)]
    if options.dtype not in ("auto", "keep"):
        changing.append("dtype")
    if changing:
        names = " and ".join(f"`{name}`" for name in changing)
        cure = "; `patches(spacing=...)` resamples as it reads" if options.resample else ""
        raise OptionError(
            f"copy=False reads voxels as their sources have them, and {names} would change them; "
            f"reset that to none, or use copy=True{cure}"
        )
    if options.pyramid:
        raise OptionError(
            "copy=False stores no voxels, and so no `pyramid`, while it uses a source's own levels anyway; "
            "use pyramid=False, or copy=True"
        )


def _check_mask_options(options: Options, given: Options) -> None:
    for name in ("mask_type", "ignore", "missing_masks", "rle_order"):
        if getattr(given, name) and not options.masks:
            raise OptionError(f"`{name}` says how masks are read; give `masks` too")
    if given.annotated and not (options.masks or options.points):
        raise OptionError("`annotated` says where masks and points hold; give `masks` or `points` too")


def _changes_values(options: Options) -> bool:
    changes_grid = options.resample or options.resize or options.crop
    return bool(changes_grid or options.channels or options.clip or options.dtype not in ("auto", "keep"))


def _as_flags(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_as_typed(value)}" for name, value in options.items())


def _as_typed(value: Any) -> str:
    """Write an option's value as it would be typed on the command line."""
    if isinstance(value, dict):
        return ",".join(f"{name}={length}" for name, length in value.items())
    if isinstance(value, list):
        return ",".join(value)
    return str(value)
