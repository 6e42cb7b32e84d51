"""The `patchwell` command. Each subcommand imports what it needs, so that `--help` is quick."""

import io
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwell.errors import OptionError, PatchwellError
from patchwell.paths import absolute_path
from patchwell_flows.display import closing_summary, description, printable
from patchwell_flows.flags import options_from, with_option_flags

app = typer.Typer(
    help="Turn tomograms and images into a zarr dataset that any trainer can stream.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command()
@with_option_flags
def prepare(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A file, a folder or a quoted glob.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The dataset to make or update.")],
    as_json: AsJson = False,
    prefect: Annotated[
        bool, typer.Option("--prefect", help="Run as a Prefect flow even with no API configured.")
    ] = False,
    **flags: Any,
) -> None:
    """Convert SOURCE into the dataset OUTPUT. A rerun converts only what has changed."""
    options = options_from(flags)
    from patchwell_flows.running import run_prepare

    report = run_prepare(source, output, options, prefect)
    typer.echo(json.dumps(report, indent=2) if as_json else closing_summary(report, output))


@app.command()
def info(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A prepared dataset.")], as_json: AsJson = False
) -> None:
    """Describe a dataset and its items."""
    from patchwell.store.versions import Version
    from patchwell.tools.summary import summarise

    summary = asdict(summarise(Version(absolute_path(dataset).resolve())))
    typer.echo(json.dumps(summary, indent=2) if as_json else description(summary))


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where raw/ and prepared/ go.")] = Path("data"),
) -> None:
    """Simulate a few tomograms, prepare them through Prefect and stream from the result."""
    from patchwell_flows.demo import run_demo

    run_demo(absolute_path(folder), typer.echo)


def main() -> None:
    """Exits with 0 when done, 1 for bad data or a failed run, and 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale can't show is no reason to fail.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="patchwell")
    except (PatchwellError, OSError) as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        sys.exit(2 if isinstance(error, OptionError) else 1)
