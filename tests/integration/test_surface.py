"""The public names are a promise. A line of surface.txt may gain an optional argument, but never goes.

`python tests/integration/test_surface.py` prints the present list.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import typer

import patchwell as pw
from patchwell.conversion.dry_run import ItemPreview, Preview
from patchwell.reader.verification import Verdict
from patchwell.report.summary import ItemSummary, Summary
from patchwell.store.pruning import Pruned
from patchwell_flows.cli.commands import app

MODULES = ("patchwell", "patchwell.torch", "patchwell.keras", "patchwell_flows")
PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__contains__")


def arguments_of(function):
    signature = inspect.signature(function)
    plain = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def members_of(kind):
    found = {}
    for own in (one for one in reversed(kind.__mro__) if one.__module__.startswith("patchwell")):
        for targets in re.findall(r"^ +((?:self\.\w+(?:, )?)+)(?::.*)? = ", inspect.getsource(own), re.MULTILINE):
            found |= dict.fromkeys(targets.replace("self.", "").split(", "), "")
        found |= dict.fromkeys([*vars(own), *inspect.get_annotations(own)], "")
    for name in sorted(name for name in found if not name.startswith("_") or name in PROTOCOLS):
        is_method = inspect.isfunction(value := getattr(kind, name, None)) or inspect.ismethod(value)
        yield name + (arguments_of(value) if is_method and name not in PROTOCOLS else "")


def python_names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if value is pw.Options:
                for option, field in value.model_fields.items():
                    yield f"{path}.{field.alias or option} = {field.default!r}"
            elif inspect.isclass(value):
                bases = ", ".join(base.__name__ for base in value.__bases__) if issubclass(value, Exception) else ""
                yield path + (arguments_of(value) if value is pw.Augment else f": {bases}" if bases else "")
                yield from (f"{path}.{member}" for member in members_of(value))
            elif flow := getattr(value, "fn", None):
                yield f"{path}{arguments_of(flow)}: the flow {value.name}, at {flow.__module__}"
            else:
                yield path + arguments_of(value)


def commands():
    """`prepare` also has a flag for each option."""
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(
            [
                "patchwell",
                name,
                *(one.metavar if one.opts[0][0] != "-" else "/".join(one.opts) for one in command.params),
            ]
        )
    printed = {
        "info": [Summary, ItemSummary],
        "prepare --dry-run": [Preview, ItemPreview],
        "verify": [Verdict],
        "prune": [Pruned],
    }
    for name, kinds in printed.items():
        for kind, below in zip(kinds, ["", " items"], strict=False):
            yield f"{name} --json{below}: {' '.join(field.name for field in dataclasses.fields(kind))}"


def test_the_public_surface_is_the_pinned_one():
    assert [*python_names(), *commands()] == (Path(__file__).parents[1] / "surface.txt").read_text().splitlines()


def test_the_package_shows_nothing_else():
    assert dir(pw) == sorted(pw.__all__)


if __name__ == "__main__":
    print(*python_names(), *commands(), sep="\n")
