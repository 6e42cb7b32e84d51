"""Recipes: the options of a run in a TOML or YAML file, with its source, output and schedule."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchwell.config.bounds import check_bounds
from patchwell.config.options import OPTION_FIELDS, Options, parse_options, with_paths_from
from patchwell.config.sources import ENTRY_KEYS, PlainSources, locate, plain_sources
from patchwell.core.messages import suggestion
from patchwell.errors import OptionError
from patchwell.fs.credentials import refuse_credentials
from patchwell.fs.failures import reaching
from patchwell.fs.paths import StrPath, absolute_path, located
from patchwell.fs.text import read_text

# The keys that a recipe has beside the options.
_PATH_KEYS = ("source", "output")
_RUN_KEYS = (*_PATH_KEYS, "schedule", "timezone")
_KEYS = (*OPTION_FIELDS, *_RUN_KEYS, "sources")

_MOST_BYTES = 1_000_000
_MOST_QUOTED = 4096
# The deepest that makes sense is a list in a source, in the list of sources, in the recipe.
_MOST_YAML_LEVELS = 8
# The time that tomllib takes grows with the square of a dotted key's length.
_LONG_DOTTED_KEY = re.compile(
    r"""(?m)(?:^[ \t\[]*+|[{,][ \t]*+)(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){32}"""
)
# Between double quotes, C:\new is a line break and `ew`. In these, the first backslash isn't doubled.
_QUOTED_DRIVE = re.compile(r"""(?m)^[^#'\n]*?"(?:\w[\w .-]{0,99}=)?[A-Za-z]:\\(?!\\)""")
_BACKSLASH_CURE = "between double quotes a backslash starts an escape; write C:/data, or use single quotes: 'C:\\data'"


@dataclass(frozen=True)
class Recipe:
    """What a recipe file says. Its paths are absolute, and a key that it lacks is None."""

    options: Options
    # What `source` or `[[sources]]` says.
    source: PlainSources | None = None
    output: str | None = None
    # When `patchwell serve` runs it.
    schedule: str | None = None
    timezone: str | None = None


def read_recipe(file: StrPath) -> Recipe:
    """Read a .toml, .yaml or .yml recipe. The paths in it are relative to its folder.

    Raises:
        OptionError: The file can't be read or parsed, is empty, or holds an unknown key, a bad value or a password.
    """
    locate(file, "a recipe")
    path = absolute_path(file)
    with reaching(path, error_type=OptionError):
        if path.stat().st_size > _MOST_BYTES:
            raise OptionError(f"{path}: it is over 1 MB, which is too much for a recipe")
    text = read_text(path, OptionError)
    try:
        return _parse_recipe(path, text)
    except OptionError as error:
        # Any other complaint might quote the line that holds the secret.
        raise OptionError(f"{path}: {_find_secret(text) or error}") from None


def _parse_recipe(path: Path, text: str) -> Recipe:
    entries = _parse_entries(path, text)
    run: dict[str, Any] = {}
    for key in _RUN_KEYS:
        value = entries.pop(key, None)
        if value is None:
            continue
        if key == "source" and isinstance(value, list):
            run[key] = _parse_sources(value, path.parent)
            continue
        check_bounds(key, value)
        if not isinstance(value, str) or not value:
            raise OptionError(f"{key}={value!r:.200}: expected text")
        run[key] = str(located(value, path.parent)) if key in _PATH_KEYS else value
    if "sources" in entries:
        if "source" in run:
            raise OptionError("it has both `source` and `sources`; move that source into the list")
        run["source"] = _parse_sources(entries.pop("sources"), path.parent)
    options = parse_options(entries, none_resets=True)
    return Recipe(with_paths_from(path.parent, options), **run)


def _parse_sources(listed: Any, folder: Path) -> PlainSources:
    if not isinstance(listed, list):
        raise OptionError("`sources` is a list; in TOML, start each source with [[sources]], in double brackets")
    entries = []
    for entry in listed:
        if not isinstance(entry, dict):
            entries.append(entry)
            continue
        keys = _by_key(entry, (*ENTRY_KEYS, *_KEYS))
        for key in keys:
            if key not in ENTRY_KEYS:
                raise OptionError(f"`{key}` is for the whole dataset, so it goes above the first of the sources")
        entries.append(keys)
    return plain_sources(entries, folder, none_resets=True)


def _find_secret(text: str) -> OptionError | None:
    """Return the complaint about a password or a key that stands outside the comments, if there is one."""
    for line in text.splitlines():
        if line.lstrip().startswith("#"):
            continue
        try:
            # No message quotes more of a line than this.
            refuse_credentials(line.partition(" #")[0][:_MOST_QUOTED])
        except OptionError as error:
            return error
    return None


def _parse_entries(path: Path, text: str) -> dict[str, Any]:
    """Return the recipe's values by key."""
    if _QUOTED_DRIVE.search(text):
        raise OptionError(_BACKSLASH_CURE)
    suffix = path.suffix.lower()
    if suffix == ".toml":
        document = _parse_toml(text)
    elif suffix in (".yaml", ".yml"):
        document = _parse_yaml(text)
    else:
        raise OptionError("a recipe's name ends in .toml, .yaml or .yml")
    if not isinstance(document, dict):
        raise OptionError("a recipe is a list of keys and values, such as `patch: 96`")
    if not document:
        raise OptionError("it is empty, as a failed copy would be; write the options in it, or give no recipe")
    return _by_key(document, _KEYS)


def _by_key(document: dict[str, Any], known_keys: Sequence[str]) -> dict[str, Any]:
    """Check the keys, and spell them as the options are. A key may be written like a flag, as `--max-error` is."""
    entries = {}
    for written_key, value in document.items():
        check_bounds("a key", written_key)
        key = re.sub(r"[-\s]+", "_", written_key.strip("- ").lower())
        if key not in known_keys:
            raise OptionError(f"there is no option {written_key!r}{suggestion(key, known_keys)}")
        if key in entries:
            raise OptionError(f"{key} is set twice")
        entries[key] = value
    return entries


def _parse_toml(text: str) -> Any:
    if _LONG_DOTTED_KEY.search(text):
        raise OptionError("its keys are nested too deeply")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = f"; {_BACKSLASH_CURE}" if re.search(r"Unescaped|hex value|Unicode scalar", str(error)) else ""
        raise OptionError(f"it is not valid TOML ({error}){hint}") from None
    except RecursionError:
        raise OptionError("its values are nested too deeply") from None
    except ValueError:
        raise OptionError("a number in it is too large") from None


def _parse_yaml(text: str) -> Any:
    """Parse YAML, leaving every value as text, as a flag's is. YAML's own guesses make 007 a number and `no` false."""
    import yaml

    def to_python(node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [to_python(element) for element in node.value]
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise OptionError("a key must be text; put a path that starts with {source} in quotes")
            if key.value in mapping:
                raise OptionError(f"{key.value} is set twice")
            mapping[key.value] = to_python(value)
        return mapping

    try:
        levels = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            levels += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if levels > _MOST_YAML_LEVELS:
                raise OptionError("its values are nested too deeply")
        root = yaml.compose(text, yaml.SafeLoader)
    except OptionError:
        raise
    # An escape such as \U99999999 is no character, which the parser leaves Python to find.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "in").split())
        hint = "; put a glob in quotes" if "alias" in cause else ""
        if "escape" in cause:
            hint = f"; {_BACKSLASH_CURE}"
        raise OptionError(f"it is not valid YAML ({cause}){hint}") from None
    if root is None:
        return {}
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
        raise OptionError("YAML aliases (*name) are not read; write the value out, and put a glob in quotes")
    return to_python(root)
