"""Signals, and children that outlive Ctrl-C so that they can be stopped in order."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

if sys.platform == "win32":
    import _winapi
    import msvcrt

    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    _POLL_SECONDS = 0.1

    def shield_children() -> None:
        """Windows has no signal masks. Prefect gives each run a process group of its own, which Ctrl-C spares."""

    def start_shielded(
        command: Sequence[str], listener: socket.socket, locked: Sequence[int], **options: Any
    ) -> subprocess.Popen[bytes]:
        # A lock can't be handed on here, so it ends with this process. Nor is a socket inherited reliably, so the child
        # listens anew at the same address.
        host, port = listener.getsockname()
        listener.close()
        # Without a share in the console, it gets neither Ctrl-C nor Ctrl-Break.
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        return subprocess.Popen([*command, f"{host}:{port}"], creationflags=flags, **options)

    def parents_listener() -> socket.socket:
        host, _, port = sys.argv[-1].rpartition(":")
        return socket.create_server((host, int(port)))

    def wait_until_input_closes() -> None:
        # A read that waits would hold up every other use of the handle, such as that by a library as it loads.
        with suppress(OSError):
            while True:
                _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
                time.sleep(_POLL_SECONDS)

else:
    # Those by which a user or a service manager asks a program to stop.
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def shield_children() -> None:
        """Keep the terminal's signals from the processes that this thread starts from now on."""
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGHUP))

    def start_shielded(
        command: Sequence[str], listener: socket.socket, locked: Sequence[int], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start a child that none of `STOP_SIGNALS` reaches.

        Args:
            command: The program and its arguments. One more is added, for `parents_listener`.
            listener: A socket that the child takes over.
            locked: The descriptors of files whose locks are to last as long as the child does.
            options: Further arguments of `subprocess.Popen`.
        """
        descriptor = listener.fileno()
        # The child inherits the signal mask.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return subprocess.Popen([*command, str(descriptor)], pass_fds=(descriptor, *locked), **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def parents_listener() -> socket.socket:
        """Return the socket that `start_shielded` handed to this process."""
        return socket.socket(fileno=int(sys.argv[-1]))

    def wait_until_input_closes() -> None:
        """Wait for the end of the standard input, which is a pipe that nothing is written to."""
        with suppress(OSError):
            os.read(0, 1)
