"""The `patchwell` command. Each subcommand imports what it needs, so that `--help` is quick."""

import atexit
import gc
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwell.core.messages import LOGGER, in_command, some
from patchwell.errors import OptionError, PatchwellError, printable
from patchwell.fs.paths import absolute_path, located
from patchwell_flows import display
from patchwell_flows.cli.flags import CommandWithOptionFlags, options_from
from patchwell_flows.server.settings import configured_api

app = typer.Typer(
    help="Turn tomograms and images into a zarr dataset that any trainer can stream.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Dataset = Annotated[str, typer.Argument(metavar="DATASET", help="A prepared dataset: a folder or a URL.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"patchwell {version('patchwell')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command(cls=CommandWithOptionFlags)
def prepare(
    context: typer.Context,
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]... [OUTPUT]", help="Each SOURCE is a file, folder, glob or URL. OUTPUT is the dataset."
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="RECIPE", help="A TOML or YAML file of options. Flags beat it.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what was found, how it was read and its size. Writes nothing.")
    ] = False,
    as_json: AsJson = False,
    prefect: Annotated[
        bool, typer.Option("--prefect", help="Run as a Prefect flow even with no API configured.")
    ] = False,
) -> None:
    """Convert SOURCE into the dataset OUTPUT. A rerun converts only what has changed."""
    from patchwell.config.options import Options
    from patchwell.config.recipes import Recipe, read_recipe
    from patchwell.fs.credentials import refuse_credentials

    for path in paths or ():
        refuse_credentials(path)
    recipe = read_recipe(config) if config else Recipe(Options())
    options = options_from(context, recipe.options)
    source, output = _source_and_output(paths) if paths else (recipe.source, recipe.output)
    if source is None or output is None:
        raise OptionError("give SOURCE and OUTPUT, or --config with a recipe that has `source` and `output`")

    # This import is slow, so it waits until the arguments are known to be sound.
    from patchwell_flows.cli.running import run_prepare, run_preview

    if dry_run:
        preview = run_preview(source, output, options)
        _print_result(preview, display.dry_run_text, as_json)
        raise typer.Exit(1 if preview["refusal"] else 0)
    result = run_prepare(source, output, options, force_flow=prefect)
    _print_result(result, partial(display.prepared_text, output=output), as_json)


@app.command()
def info(dataset: Dataset, as_json: AsJson = False) -> None:
    """Describe a dataset and its items."""
    from patchwell.report.summary import summarise
    from patchwell.store.versions import Version

    version = Version(located(dataset).resolve())
    most_items = None if as_json else display.MOST_ITEMS_PRINTED
    _print_result(asdict(summarise(version, most_items)), display.info_text, as_json)


@app.command(short_help="Write an HTML page to check a dataset by eye.")
def report(
    dataset: Dataset,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: the dataset's name with .html, here."),
    ] = None,
) -> None:
    """Write one HTML file with what looks wrong, slices, patches, histograms and class counts."""
    from patchwell.stream.drawing.report_pictures import write_report

    file, findings = write_report(dataset, output)
    typer.echo(display.report_text(str(file), [finding.title for finding in findings]))


@app.command(short_help="Write an item or a prediction as MRC, TIFF, NIfTI or NRRD.")
def export(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="(DATASET ID | PREDICTION) FILE", help="FILE ends in .mrc, .tif, .ome.tif, .nii, .nii.gz or .nrrd."
        ),
    ],
    mask: Annotated[bool, typer.Option("--mask", help="Write the item's mask, as class ids.")] = False,
    paired: Annotated[bool, typer.Option("--paired", help="Write the item's paired image.")] = False,
    channel: Annotated[int | None, typer.Option(min=0, metavar="N", help="Write one channel, counted from 0.")] = None,
    argmax: Annotated[bool, typer.Option("--argmax", help="Write the number of each voxel's highest channel.")] = False,
) -> None:
    """Write an item, or what `predict` saved, as MRC, TIFF, NIfTI or NRRD that overlays its source."""
    from patchwell.inference.export import export as export_file

    item: str | None
    match arguments:
        case [source, item, file]:
            pass
        case [source, file]:
            item = None
        case _:
            raise OptionError("give DATASET, ID and FILE, or PREDICTION and FILE")
    with in_command(item="its ID: DATASET ID FILE"):
        message = export_file(source, file, item=item, mask=mask, paired=paired, channel=channel, argmax=argmax)
    typer.echo(printable(message))


@app.command()
def verify(dataset: Dataset, as_json: AsJson = False) -> None:
    """Check every stored part against its checksum. Exits with 1 if anything is damaged."""
    from patchwell_flows.cli.running import run_verify

    verdict = run_verify(dataset)
    _print_result(verdict, display.verdict_text, as_json)
    raise typer.Exit(1 if verdict["faults"] else 0)


@app.command(short_help="Remove a dataset's old versions.")
def prune(
    dataset: Dataset,
    keep: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long a replaced version stays, such as 7d. Default: the dataset's."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Remove the replaced versions that `keep` no longer covers, and the parts that only they use."""
    from patchwell import api

    _print_result(asdict(api.prune(dataset, keep)), display.pruned_text, as_json)


@app.command(short_help="Run recipes on a schedule, as Prefect deployments.")
def serve(
    recipes: Annotated[
        list[Path] | None, typer.Argument(metavar="[RECIPE]...", help="Recipes with a source, output and schedule.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The local server's port. Default: 4200, or any if it is taken."),
    ] = None,
) -> None:
    """Offer the flows as Prefect deployments and run the recipes on their schedules, until Ctrl-C."""
    from patchwell.config.recipes import read_recipe

    recipes_by_file = {absolute_path(file): read_recipe(file) for file in recipes or []}

    # Prefect is slow to import, so it waits until the recipes have been read.
    from patchwell_flows.server import serving

    serving.serve(recipes_by_file, api=configured_api(), port=port, say=typer.echo)


@app.command(short_help="Try the whole job on simulated tomograms.")
def demo(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where raw/ and prepared/ go.")] = Path("data"),
) -> None:
    """Simulate a few tomograms, prepare them through Prefect and stream from the result."""
    from patchwell_flows.cli.demo import run_demo

    run_demo(absolute_path(folder), typer.echo)


@app.command("compile")
def compile_kernels() -> None:
    """Compile the hot loops now, so that no job waits for them. For container images."""
    from patchwell_flows.cli.compiling import fill_cache

    fill_cache(typer.echo)


def _source_and_output(paths: Sequence[str]) -> tuple[str | Sequence[str], str]:
    *sources, output = paths
    if not sources:
        raise OptionError("give both SOURCE and OUTPUT, or neither and a recipe that has them")
    if len(sources) == 1:
        return sources[0], output
    # A flag took the first match of its glob, and left the others as arguments.
    if Path(output).is_file():
        raise OptionError(
            f"{output}: it is a file, so it can't be OUTPUT; if the shell has expanded a glob, put that in quotes"
        )
    # Each file would become a source, and its item would get another id than the glob gives it.
    if all(map(os.path.isfile, sources)):
        raise OptionError(
            f"{some(sources)}: these look like a glob that the shell has expanded, so put it in quotes; "
            "to make each file a source of its own, list them in a recipe"
        )
    return sources, output


def _print_result(result: Mapping[str, Any], as_text: Callable[[Mapping[str, Any]], str], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    else:
        typer.echo(as_text(result))


class _StderrHandler(logging.Handler):
    """Prints the library's warnings. It looks up `sys.stderr` each time, since a progress bar replaces that."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def main() -> None:
    """Run the command, and exit with 0 when done, 1 for bad data or a failed run, and 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale can't show is no reason to fail.
        sys.stdout.reconfigure(errors="backslashreplace")
    LOGGER.addHandler(_StderrHandler())
    # Python's last collections would spend half a second on numba's objects, just before the process ends anyway.
    atexit.register(gc.freeze)
    try:
        # On Windows, Typer would expand a glob even in quotes.
        app(prog_name="patchwell", windows_expand_args=False)
    except (PatchwellError, OSError) as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        sys.exit(2 if isinstance(error, OptionError) else 1)
