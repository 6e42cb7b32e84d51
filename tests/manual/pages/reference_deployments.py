"""The flows' result. tests/integration/test_flow.py gives the page its server."""


def check(names):
    assert names["report"]["patch"] == (64, 64, 64)
