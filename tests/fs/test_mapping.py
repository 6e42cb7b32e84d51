import psutil
import pytest

from patchwell.fs.system.limits import memory_limit


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step\n", {"job/step/memory.max": "max", "job/memory.max": "4096", "memory.max": "8192"}),
        ("5:cpu:/other\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "4096", "other/memory.max": "1"}),
    ],
)
def test_the_memory_limit_is_the_lowest_of_the_control_groups(tmp_path, groups, limits):
    assert memory_limit(tmp_path) == psutil.virtual_memory().total
    texts = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    texts["proc/self/cgroup"] = groups
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == 4096
