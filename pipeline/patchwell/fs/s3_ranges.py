"""A short cut for many ranges of S3 objects.

botocore takes over a millisecond to build and sign a request, and aiohttp copies the answer several times. So botocore
signs one request for each object, with no range in it, and that is then sent for every range. S3 allows this, since a
signature needn't cover `Range`. Credentials, endpoint, region, certificates and proxies are those of s3fs's own client.

Only a complete answer counts. Anything else is left for s3fs to ask again, so its errors and retries are the only ones.

obstore isn't used, since its requests hang in a process that was forked from one that had made any.
"""

import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

RANGES_AT_ONCE = 32
# S3 accepts a signature for 15 minutes, and botocore renews credentials 10 minutes before they end.
_SIGNATURE_SECONDS = 60
# After a failure, s3fs gets all ranges for so long. It backs off from a server that is in trouble.
_PAUSE_SECONDS = 10
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

_is_only_signing = ContextVar("is_only_signing", default=False)


class _Signed(NamedTuple):
    """A request for a whole object, and the session that can send it."""

    request: Any
    session: Any


class _NotSentError(Exception):
    """Carries a signed request out of botocore, in place of sending it."""


def try_ranges(fs: Any, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
    """Read (key, start, stop) ranges of an `S3FileSystem`'s objects at the same time. One that fails gives None."""
    try:
        return _sender_for(fs, id(fs), os.getpid()).read(ranges)
    except MemoryError:
        raise
    except Exception:  # Whatever it is, s3fs will either get past it or name it.
        return [None] * len(ranges)


@lru_cache(maxsize=4)
def _sender_for(fs: Any, *_identity: int) -> "_Sender":
    """File systems with the same options are equal, but each instance and each process needs its own connections."""
    return _Sender(fs)


class _Sender:
    """One process's threads, connections and signed requests for one file system."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._threads = ThreadPoolExecutor(RANGES_AT_ONCE, "patchwell-s3")
        # By endpoint.
        self._sessions: dict[str, Any] = {}
        # By key.
        self._signed: dict[str, _Signed] = {}
        self._signed_until = 0.0
        self._paused_until = 0.0

    def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
        from fsspec.asyn import sync

        now = time.monotonic()
        if now < self._paused_until:
            return [None] * len(ranges)
        if now > self._signed_until:
            self._signed = {}
            self._signed_until = now + _SIGNATURE_SECONDS
        signed = self._signed
        answers = []
        for key, start, stop in ranges:
            if key not in signed:
                signed[key] = sync(self._fs.loop, self._sign, key)
            answers.append(self._threads.submit(self._try_range, signed[key], start, stop))
        return [answer.result() for answer in answers]

    async def _sign(self, key: str) -> _Signed:
        """Have s3fs ask for an object as it always does, and stop it just before the request leaves."""
        bucket, name, version = self._fs.split_path(key)
        await self._fs.set_session()
        client = await self._fs.get_s3(bucket)
        client.meta.events.register_last("request-created", _hold_back, unique_id=__name__)
        endpoint = client.meta.endpoint_url
        if endpoint not in self._sessions:
            self._sessions[endpoint] = _session_like(client, self._fs)

        _is_only_signing.set(True)  # Each task has a context of its own, so other requests go on as ever.
        versioned = {"VersionId": version} if version else {}
        try:
            answer = await self._fs._call_s3("get_object", Bucket=bucket, Key=name, **versioned)  # noqa: SLF001
        except _NotSentError as held_back:
            return _Signed(held_back.args[0], self._sessions[endpoint])
        answer["Body"].close()
        raise RuntimeError("the request was sent")

    def _try_range(self, signed: _Signed, start: int, stop: int) -> bytes | None:
        if time.monotonic() < self._paused_until:
            return None
        with suppress(Exception):
            return _read_range(signed, start, stop)
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        self._signed_until = 0.0
        return None


def _hold_back(request: Any, operation_name: str, **_: object) -> None:
    if _is_only_signing.get() and operation_name == "GetObject":
        raise _NotSentError(request.prepare())


def _session_like(client: Any, fs: Any) -> Any:
    """Make botocore's blocking HTTP session, with the settings of an asynchronous client."""
    from botocore.endpoint import EndpointCreator

    config = client.meta.config
    verify = fs.client_kwargs.get("verify")
    if verify is None:
        verify = fs.session.get_config_variable("ca_bundle")
    endpoint = EndpointCreator(client.meta.events).create_endpoint(
        client.meta.service_model,
        client.meta.region_name,
        client.meta.endpoint_url,
        verify=verify,
        timeout=(config.connect_timeout, config.read_timeout),
        max_pool_connections=RANGES_AT_ONCE,
        proxies=config.proxies,
        proxies_config=config.proxies_config,
        client_cert=config.client_cert,
    )
    return endpoint.http_session


def _read_range(signed: _Signed, start: int, stop: int) -> bytes:
    """Return the range, cut short only by the object's end. Raises if the server answers with anything else."""
    request = copy(signed.request)
    request.headers = {**request.headers, "Range": f"bytes={start}-{stop - 1}"}
    answer = signed.session.send(request)
    # A body that was read to its end has already handed its connection back for the next request.
    with closing(answer.raw) as body:
        served = _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))
        if answer.status_code != 206 or not served or int(served[1]) != start:
            raise ValueError("the answer is not the range")
        data: bytes = body.read()
    if len(data) != min(stop, int(served[2])) - start:
        raise ValueError("the answer has another length")
    return data
