"""Places on fsspec file systems, with as much of `Path`'s interface as Patchwell needs."""

from patchwell.urls.client import Status
from patchwell.urls.credentials import refuse_credentials
from patchwell.urls.ranges import WORKING_BYTES, RangeFile
from patchwell.urls.url import Url, is_url, remembering

__all__ = ["WORKING_BYTES", "RangeFile", "Status", "Url", "is_url", "refuse_credentials", "remembering"]
