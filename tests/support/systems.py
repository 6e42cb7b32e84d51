"""Marks for the tests that need something which Windows lacks."""

import ctypes
import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")


def not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows {reason}")


needs_fork = not_on_windows("has no fork")
needs_links = not_on_windows("makes symbolic links only with a privilege, and Wine makes none")
changes_open_files = not_on_windows("lets nobody shorten, replace or delete a file that is mapped or open")
only_on_windows = pytest.mark.skipif(not IS_WINDOWS, reason="only Windows has these rules")


def keep_zarr_awake():
    """Under Wine, zarr-python's event loop may miss the wake-up from another thread, and then waits for good."""
    from zarr.core.sync import _get_loop

    loop = _get_loop()

    def tick():
        loop.call_later(0.02, tick)

    loop.call_soon_threadsafe(tick)
