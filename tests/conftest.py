import json
import os
import secrets
import sys
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from support.servers import moto_server
from support.systems import IS_WINE, keep_zarr_awake

# Before Prefect is imported: no user settings, and nothing that contacts another host.
_PREFECT_HOME = tempfile.TemporaryDirectory(prefix="patchwell-tests-")
for _name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[_name]
os.environ.update(PREFECT_HOME=_PREFECT_HOME.name, PREFECT_SERVER_ANALYTICS_ENABLED="false", DO_NOT_TRACK="1")
# Whether a test waits for the compiler depends on the tests before it, so that warning would come and go.
os.environ["PATCHWELL_QUIET_COMPILE"] = "1"

if IS_WINE:
    keep_zarr_awake()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


INTEGRATION = Path(__file__).parent / "integration"
FRAMEWORKS = {"jax", "keras", "monai", "tensorflow", "torch", "torchio"}
SERVERS_AND_BROWSERS = {"distributed", "moto", "playwright", "prefect"}
_HAS_INTEGRATION_TESTS = pytest.StashKey[bool]()


def pytest_collectstart(collector):
    if isinstance(collector, pytest.Module) and collector.path.is_relative_to(INTEGRATION):
        collector.config.stash[_HAS_INTEGRATION_TESTS] = True


@pytest.fixture(autouse=True)
def _quick_tier_stays_light(request):
    """Stop a run without integration tests at the first test after which something heavy is loaded."""
    yield
    if request.config.stash.get(_HAS_INTEGRATION_TESTS, False):
        return
    loaded = (FRAMEWORKS | SERVERS_AND_BROWSERS) & sys.modules.keys()
    if "s3_server" in request.fixturenames:
        loaded.add("moto")
    if loaded:
        request.session.shouldfail = "the quick tier loaded something heavy"
        pytest.fail(f"This test, or a test module, loaded {', '.join(sorted(loaded))}. Move it to tests/integration.")


@pytest.fixture(scope="session", autouse=True)
def _quick_tier_waits_for_no_disk(request):
    """Only a power cut could tell, and waiting is a fifth of the tier's time. The integration tier does sync."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.stash.get(_HAS_INTEGRATION_TESTS, False):
            patch.setattr(os, "fsync", os.fstat)  # It too fails on a closed file.
        yield


@pytest.fixture(autouse=True)
def _requests_are_repeated_at_once(monkeypatch):
    monkeypatch.setattr("patchwell.fs.retrying._RETRY_SECONDS", (0, 0, 0, 0))


def pytest_unconfigure():
    _PREFECT_HOME.cleanup()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def real():
    if not os.environ.get("PATCHWELL_REAL_DATA"):
        pytest.skip("PATCHWELL_REAL_DATA is not set")
    return Path(os.environ["PATCHWELL_REAL_DATA"])


@pytest.fixture(scope="session")
def manifest(real):
    entries = json.loads((real / "manifest.json").read_text())["entries"]
    return {entry["path"]: entry["expected"] for entry in entries}


@pytest.fixture(scope="session")
def s3_server():
    """moto's server in a process of its own, and the environment that leads this and child processes to it."""
    with moto_server() as environment, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        yield environment["AWS_ENDPOINT_URL"]


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    """The URL of a new, empty bucket."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    name = f"bucket-{secrets.token_hex(4)}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def small_shards(monkeypatch):
    """Give small volumes the many shards and tiles that large ones have."""
    monkeypatch.setattr("patchwell.store.parts.layout._SHARD_VALUES", 2**15)
    monkeypatch.setattr("patchwell.store.parts.layout._MOST_SHARD_VALUES", 2**15)
    monkeypatch.setattr("patchwell.conversion.converting.blocks._TILE_VALUES", 2**10)
    monkeypatch.setattr("patchwell.reader.indexing.BOX_VALUES", 2**10)
