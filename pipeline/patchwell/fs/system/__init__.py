"""All that depends on the operating system. No other module uses a call that one of the three systems lacks.

- `posix` and `windows`: files and memory. They have the same names in the same order, and this package offers those of
  the system at hand. Linux and macOS share `posix`.
- `win32`: the calls of Windows that Python doesn't wrap.
- `holding`: waiting for a file that another program holds, as only Windows has to.
- `kernel_calls`: reading files from compiled code.
- `limits`: the memory and the cores that the process may use.
- `processes`: signals, and starting and stopping children.
- `names`: how paths and commands are spelled, and the paths that Windows can't have.
- `globbing`: globs that match the same files everywhere.
"""

import sys

if sys.platform == "win32":
    from patchwell.fs.system import windows as _system
else:
    from patchwell.fs.system import posix as _system

READ_FLAGS = _system.READ_FLAGS
MAPPINGS_SHOW_WRITES = _system.MAPPINGS_SHOW_WRITES
open_descriptor = _system.open_descriptor
read_at = _system.read_at
read_into = _system.read_into
write_at = _system.write_at
allow_holes = _system.allow_holes
change_time = _system.change_time
most_open_files = _system.most_open_files
announce_reads = _system.announce_reads
disk_reads = _system.disk_reads
start_writing = _system.start_writing
sync_folder = _system.sync_folder
replace = _system.replace
is_in_use = _system.is_in_use
lock = _system.lock
unlock = _system.unlock
nameless_file = _system.nameless_file
for_child = _system.for_child
from_parent = _system.from_parent
map_for_reading = _system.map_for_reading
private_pages = _system.private_pages
