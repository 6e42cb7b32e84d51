"""A command-line flag for each field of `Options`, so that the two can't drift apart."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from patchwell.config.options import Options

# Each heading, by the first of its options. The options come in the order of `Options`.
HEADINGS = {
    "patch": "The patch index",
    "include": "Which inputs are read, and how",
    "masks": "Masks and paired images",
    "points": "Points and labels",
    "copy": "How voxels are stored",
    "resample": "Making scans alike",
    "folds": "Folds",
    "memory": "How the run goes",
}
_REPEATABLE = ("include", "exclude")
# The key of the context's `meta` under which the flags' values wait for `options_from`.
_FLAG_VALUES = "patchwell.flags"


class CommandWithOptionFlags(TyperCommand):
    """A subcommand that has a flag for each option.

    It gets these flags only once it is chosen, since loading pydantic would double the time of `--help`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from patchwell.config.options import OPTION_FIELDS

        self.params += _flags_for(OPTION_FIELDS)
        remaining = super().parse_args(ctx, args)
        ctx.meta[_FLAG_VALUES] = {name: ctx.params.pop(name, None) for name in OPTION_FIELDS}
        return remaining

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the flags under the manual's headings, since there are too many to read through."""
        sections: dict[str, list[Any]] = defaultdict(list)
        heading = "Options"
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((parameter.metavar, getattr(parameter, "help", "")))
                continue
            heading = "Options" if parameter.name == "help" else HEADINGS.get(parameter.name or "", heading)
            sections[heading].append(parameter.get_help_record(ctx))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def options_from(context: typer.Context, recipe: "Options") -> "Options":
    """Lay the flags that were given over a recipe's options. The value `none` resets an option to its default.

    Raises:
        OptionError: A flag's value is not valid, or is at odds with another option.
    """
    from patchwell.config.options import parse_options

    given = {}
    for name, value in context.meta[_FLAG_VALUES].items():
        if isinstance(value, tuple):
            value = list(value)
        if value not in (None, []):
            given[name] = value
    flags = parse_options(given, none_resets=True)
    return parse_options(recipe.model_dump(exclude_unset=True) | flags.model_dump(exclude_unset=True))


def _flags_for(fields: Mapping[str, "FieldInfo"]) -> list[Any]:
    """Have Typer make the flags. It works from a function's signature, so it is shown a stand-in."""

    def stand_in() -> None: ...

    parameters = [_parameter_for(name, field) for name, field in fields.items()]
    stand_in.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    app = typer.Typer(add_completion=False)
    app.command()(stand_in)
    return list(typer.main.get_command(app).params)


def _parameter_for(name: str, field: "FieldInfo") -> inspect.Parameter:
    # Values stay text until `Options` reads them, so flags and keywords get the same checks and messages.
    value_type: Any = str
    metavar: str | None = "VALUE"
    if field.annotation is bool:
        value_type = bool
        metavar = None
    elif name in _REPEATABLE:
        value_type = list[str]
    option = typer.Option(help=field.description, show_default=False, metavar=metavar)
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
