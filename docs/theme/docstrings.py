"""Tells mkdocstrings how to read the two habits of Patchwell's docstrings that aren't Google's."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^Example:$", re.MULTILINE)
# A line such as "Where patches lie:", and the name that the indented text below it starts with.
_GROUP = re.compile(r"^(?P<title>[A-Z][^\n:]* [^\n:]*):\n(?= {4}(?P<name>\w+): )", re.MULTILINE)


class Sections(griffe.Extension):
    """Makes `Example:` a section of code, and a titled group of arguments a section of arguments."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = _EXAMPLE.sub("Examples:", obj.docstring.value)
            obj.docstring.value = _GROUP.sub(r"Args: \g<title>:\n", text)
