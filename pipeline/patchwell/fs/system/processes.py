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
        # A lock can't be handed on here, so it ends with this process.
        listener.set_inheritable(True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [listener.fileno()]})
        # Without a share in the console, it gets neither Ctrl-C nor Ctrl-Break.
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        return subprocess.Popen(command, startupinfo=inherited, creationflags=flags, **options)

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
            command: The program and its arguments.
            listener: A socket that the child gets under the same number.
            locked: The descriptors of files whose locks are to last as long as the child does.
            options: Further arguments of `subprocess.Popen`.
        """
        # The child inherits the signal mask.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return subprocess.Popen(command, pass_fds=(listener.fileno(), *locked), **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def wait_until_input_closes() -> None:
        """Wait for the end of the standard input, which is a pipe that nothing is written to."""
        with suppress(OSError):
            os.read(0, 1)
