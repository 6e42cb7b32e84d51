"""Places on fsspec file systems, with as much of `Path`'s interface as Patchwell needs."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from patchwell.errors import OptionError

_EXTRAS = {
    "s3": "'patchwell[s3]'",
    "s3a": "'patchwell[s3]'",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "abfs": "adlfs",
    "az": "adlfs",
}
_SCHEME = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://")
# A user name and password before the host, or a query, which is where signed links carry their token.
_SECRET = re.compile(r"(?<=://)(?:[^/@]*:[^@]*@|[^/@:]*@(?=[^/]*/.*\?))|\?[^/]*=.*", re.DOTALL)
# Both directions buffer a block. S3 takes no smaller parts than 5 MiB.
_BLOCK_BYTES = 2**23


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def refuse_credentials(text: str) -> None:
    """A URL is stored in the dataset and shown in logs, so one with a secret is never taken."""
    if is_url(text) and _SECRET.search(text):
        raise OptionError(
            f"a {text.partition(':')[0]} URL holds a password or token, which would be stored and logged; give "
            "credentials through the environment or fsspec's configuration"
        )


@dataclass(frozen=True, order=True)
class Url:
    """It holds no connection, so it can be pickled and used after a fork."""

    # Such as `s3://bucket`, and the steps below that.
    host: str
    steps: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Url":
        refuse_credentials(text)
        scheme, _, rest = text.partition("://")
        host, _, path = rest.partition("/")
        return cls(f"{scheme}://{host}") / path

    def __str__(self) -> str:
        return "/".join([self.host, *self.steps])

    def __truediv__(self, below: str | PurePosixPath | Path) -> "Url":
        steps = list(self.steps)
        for step in str(below).split("/"):
            if step == "..":
                del steps[-1:]
            elif step not in ("", "."):
                steps.append(step)
        return Url(self.host, tuple(steps))

    @property
    def name(self) -> str:
        return self.steps[-1] if self.steps else self.host.partition("://")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.host, self.steps[:-1])

    @property
    def parents(self) -> list["Url"]:
        return [Url(self.host, self.steps[:depth]) for depth in reversed(range(len(self.steps)))]

    @property
    def fs(self) -> Any:
        """fsspec keeps one for each process."""
        import fsspec

        try:
            return fsspec.core.url_to_fs(f"{self.host}/")[0]
        except (ImportError, ValueError) as error:
            package = _EXTRAS.get(self.host.partition(":")[0])
            cause = f"it needs another package: pip install {package}" if package else str(error)
            raise OptionError(f"{self}: {cause}") from None

    @property
    def key(self) -> str:
        """Its path as `fs` takes and lists it."""
        return str(self.fs._strip_protocol(str(self)))

    def resolve(self) -> "Url":
        return self

    def read_bytes(self) -> bytes:
        return bytes(self.fs.cat_file(self.key))

    def open(self, mode: str, buffering: int = -1) -> IO[bytes]:
        file: IO[bytes] = self.fs.open(self.key, mode, block_size=_BLOCK_BYTES)
        return file
