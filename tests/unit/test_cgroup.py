import pytest

from outlast.daemon.health.memory import MemoryMonitor
from outlast.ops.cgroup import Cgroup


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000\n", "memory.stat": "anon 900\nfile 5000\nshmem 60\n"},
        {"memory.limit_in_bytes": "1000\n", "memory.stat": "rss 1\ntotal_rss 900\ntotal_shmem 60\n"},
    ],
    ids=["v2", "v1"],
)
def test_the_default_memory_limit_is_just_under_the_containers(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert Cgroup(tmp_path).used_bytes() == 960
    assert MemoryMonitor(None, Cgroup(tmp_path)).limit_bytes == 950
    for name, unlimited in (("memory.max", "max"), ("memory.limit_in_bytes", "9223372036854771712")):
        (tmp_path / name).write_text(unlimited)
    assert MemoryMonitor(None, Cgroup(tmp_path)).limit_bytes is None
