"""A folder served read-only as the S3 bucket `bench`, on loopback.

moto reads a whole object for each range, which would measure it and not the readers.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ERROR = b"<Error><Code>NoSuchKey</Code><Message>There is no such key</Message></Error>"
_NO_KEYS = b"<ListBucketResult><KeyCount>0</KeyCount><IsTruncated>false</IsTruncated></ListBucketResult>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        key = unquote(urlsplit(self.path).path).removeprefix("/bench").lstrip("/")
        path = (self.server.folder / key).resolve()
        if not (path.is_relative_to(self.server.folder) and path.is_file()):
            body = _ERROR if key else _NO_KEYS
            self._start(404 if key else 200, len(body))
            self.wfile.write(body * (self.command == "GET"))
            return
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        start, stop = (int(first), min(int(last or size) + 1, size)) if first else (max(size - int(last), 0), size)
        ranged = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if "Range" in self.headers else {}
        self._start(206 if ranged else 200, stop - start, ETag=f'"{size}"', **ranged)
        if self.command == "GET":
            with path.open("rb") as file, suppress(ConnectionError):
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET  # noqa: N815

    def _start(self, status: int, length: int, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_: object) -> None:
        """Readers are killed with their connections open."""


def _serve(server: _Server) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])  # The readers have the last core.
    server.serve_forever()


@contextmanager
def serving(folder: Path) -> Iterator[None]:
    """Also points this process's environment, and so its children, at the server."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.folder = folder.resolve()
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(server,), daemon=True)
        process.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )
    try:
        yield
    finally:
        process.kill()
        process.join()
