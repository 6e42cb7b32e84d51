"""The store's dealings with the file system."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from patchwell.errors import DatasetError

METADATA = "zarr.json"


def unique_suffix() -> str:
    return secrets.token_hex(4)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read or make sense of a stored file into an error that names it."""
    try:
        yield
    except FileNotFoundError:
        raise DatasetError(f"{path}: it is missing; the dataset is damaged or was only partly copied") from None
    except OSError as error:
        raise DatasetError(f"{path}: it can't be read ({error.strerror})") from error
    except (LookupError, TypeError, ValueError) as error:
        raise DatasetError(f"{path}: it is damaged ({error})") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(f"{path}: it can't be written ({error.strerror})") from error


def write_file(path: Path, data: bytes | memoryview) -> None:
    """Write a file through to the disk, making its folders."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable, as syncing a file does for its bytes."""
    with writing(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_tree(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync_folder(Path(folder))
    sync_folder(top.parent)


def group_metadata(attributes: dict[str, Any] | None = None) -> bytes:
    return json_bytes({"zarr_format": 3, "node_type": "group", "attributes": attributes or {}})


def write_group(folder: Path, attributes: dict[str, Any] | None = None) -> None:
    write_file(folder / METADATA, group_metadata(attributes))


def json_bytes(document: dict[str, Any]) -> bytes:
    return json.dumps(document, allow_nan=False, indent=1).encode()


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Write a group whose attributes carry their own checksum."""
    write_group(folder, {"patchwell": {**record, "xxh3": _checksum(record)}})


def read_record(folder: Path) -> dict[str, Any]:
    record = read_attributes(folder)
    with reading(folder / METADATA):
        if record.pop("xxh3") != _checksum(record):
            raise ValueError("its checksum doesn't match")
    return record


def _checksum(record: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True).encode())


def read_attributes(folder: Path) -> dict[str, Any]:
    """Patchwell's own attributes of a zarr node."""
    with reading(folder / METADATA):
        return dict(json.loads((folder / METADATA).read_bytes())["attributes"]["patchwell"])
