"""The page of errors quotes messages in the words that the code has."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def wording_of(node):
    """A string's text, with … for each value that is put into it."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(wording_of, node.values))
    return str(node.value) if isinstance(node, ast.Constant) else "…"


def strings_in(path):
    """All but docstrings, which no user gets as a message."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = [node for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant)]
    return [wording_of(node) for node in strings if node not in docstrings]


def test_each_quotation_is_part_of_a_message():
    page = (ROOT / "docs/reference/errors.md").read_text("utf-8")
    quotations = [line.removeprefix("> ") for line in page.splitlines() if line.startswith("> ")]
    messages = "\n".join(text for path in (ROOT / "pipeline/patchwell").rglob("*.py") for text in strings_in(path))

    assert len(quotations) == page.count("\n### ") > 0
    assert [quotation for quotation in quotations if quotation not in messages] == []
