"""Every error that Patchwell raises on purpose."""


class PatchwellError(Exception):
    """The base class. The message names the file, the cause and any option that mends it."""


class OptionError(PatchwellError, ValueError):
    """An option or argument is unknown, malformed or at odds with the data."""


class SourceError(PatchwellError):
    """An input file is missing, damaged or ambiguous."""


class DatasetError(PatchwellError):
    """A dataset can't be read or written."""


class MissingItemError(PatchwellError, KeyError, IndexError):
    """There is nothing under the id or position asked for."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return str(self.args[0])
