"""A command-line flag for each field of `Options`, so that the two can't drift apart."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from patchwell.options import Options, parse_options

_REPEATABLE = ("include", "exclude")


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's `**flags` by the flags, as typer sees it."""
    signature = inspect.signature(command)
    own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    command.__signature__ = signature.replace(parameters=[*own, *map(_flag, Options.model_fields)])  # type: ignore[attr-defined]
    return command


def _flag(name: str) -> inspect.Parameter:
    field = Options.model_fields[name]
    # Values stay text until `Options` reads them, so flags and keywords get the same checks and messages.
    kind: Any = bool if field.annotation is bool else list[str] if name in _REPEATABLE else str
    option = typer.Option(help=field.description, show_default=False, metavar=None if kind is bool else "VALUE")
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def options_from(flags: Mapping[str, Any], recipe: Options) -> Options:
    """Only the flags that were given count as set, and they beat the recipe. `none` resets an option to its default."""
    given = parse_options({name: value for name, value in flags.items() if value not in (None, [])}, none_resets=True)
    return parse_options(recipe.model_dump(exclude_unset=True) | given.model_dump(exclude_unset=True))
