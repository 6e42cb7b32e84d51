"""Write the reference pages of the command and of the options, from the code. `make docs` runs this."""

import re
from pathlib import Path

import typer

from patchwell.config.options import OPTION_FIELDS
from patchwell_flows.cli.commands import app
from patchwell_flows.cli.flags import HEADINGS

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate.py from the code. Change that, and run `make docs`. -->"

COMMAND_OPENING = """\
# The command

`patchwell` prepares datasets and looks after them. Each subcommand prints its own help:

```sh
patchwell prepare --help
```

`patchwell --version` prints the installed version.

The exit status is 0 when it is done, 1 for bad data or a failed run, and 2 for bad usage."""

OPTIONS_OPENING = """\
# Options

These options say how a dataset is prepared. Each is a keyword of `pw.prepare`, a flag of `patchwell prepare` and a key
of a [recipe](preparing.md). So these two calls do the same:

```python
import patchwell as pw

pw.prepare("tomograms/", "data.zarr", patch=32, max_error=0.01)
```

```sh
patchwell prepare tomograms/ data.zarr --patch 32 --max-error 0.01
```

- A flag has hyphens where the option has underscores.
- In Python, a value may be written as on the command line: `patch="80,160,160"` is `patch=(80, 160, 160)`.
- A rerun keeps the stored options that it doesn't mention. To put one back to its default, pass `None` in Python, or
  `none` in a flag or a recipe."""


def pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    paragraphs_by_name = {"command.md": _command_page(), "options.md": _options_page()}
    return {REFERENCE / name: "\n\n".join([*page, NOTICE]) + "\n" for name, page in paragraphs_by_name.items()}


def _command_page() -> list[str]:
    paragraphs = [COMMAND_OPENING]
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        flags = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        usage = ["patchwell", name, *(argument.metavar for argument in arguments)]
        if flags:
            usage.append("[FLAGS]")
        paragraphs += [f"## {name}", f"```\n{' '.join(usage)}\n```", _escaped(command.help)]
        if command.params:
            paragraphs.append("\n".join(f"- `{_spelling(entry)}`: {_help(entry)}" for entry in command.params))
        if name == "prepare":
            paragraphs.append("Every [option](options.md) is a flag too, such as `--points picks.csv`.")
    return paragraphs


def _spelling(parameter) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar
    names = ", ".join(parameter.opts)
    if parameter.is_flag:
        return names
    return f"{names} {parameter.metavar or parameter.name.upper()}"


def _help(parameter) -> str:
    text = _escaped(parameter.help)
    if isinstance(parameter.default, str | Path):
        text += f" Default: `{parameter.default}`."
    return text


def _options_page() -> list[str]:
    paragraphs = [OPTIONS_OPENING]
    for name, field in OPTION_FIELDS.items():
        if name in HEADINGS:
            paragraphs.append(f"## {HEADINGS[name]}")
        text = _escaped(field.description)
        if field.annotation is bool:
            flag = name.replace("_", "-")
            text += f" The flags are `--{flag}` and `--no-{flag}`."
        paragraphs += [f"### `{name}`", text]
    return paragraphs


def _escaped(text: str) -> str:
    """Keep help such as `_,1,1mm` from being read as emphasis. What is in backticks is code already."""
    return re.sub(r"(`[^`]*`)|([_*<])", lambda found: found[1] or "\\" + found[2], text)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8", newline="\n")
