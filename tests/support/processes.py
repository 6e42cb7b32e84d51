"""Python and the `patchwell` command, each in a process of its own."""

import subprocess
import sys


def run_python(*arguments, **more):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **more)


def run_command(*arguments, **more):
    return run_python("-m", "patchwell_flows", *arguments, **more)


def serve_first_bag(bags, pipe):
    """A worker that sends all patches of the first bag whenever it is asked, by indexing and by iterating."""
    while pipe.recv():
        pipe.send([bag.take(range(len(bag))) for bag in (bags[0], next(iter(bags)))])


def serve_epoch(epoch, pipe):
    """A worker that sends a shared epoch whenever it is asked."""
    while pipe.recv():
        pipe.send(epoch.get())
