"""Reads the container's memory limit, its use, and the kernel's count of OOM kills, on cgroup v1 or v2."""

import contextlib
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
# cgroup v1 spells "no limit" as a number near 2^63.
_UNLIMITED = 2**60


class Cgroup:
    def __init__(self, folder: Path | None = None) -> None:
        self._own = folder or _own_folder()
        # The tightest limit may be on an ancestor, such as the pod or the batch job.
        above = [] if folder else [parent for parent in self._own.parents if parent.is_relative_to(_ROOT)]
        limits = [(limit, each) for each in (self._own, *above) if (limit := _limit_of(each))]
        self.limit_bytes, self._limited = min(limits, key=lambda pair: pair[0], default=(None, self._own))

    def used_bytes(self) -> int:
        """Excludes the page cache, which the kernel reclaims before it kills a process."""
        stat = _table(self._limited / "memory.stat")
        if "anon" in stat:
            return stat["anon"] + stat.get("shmem", 0)
        return stat.get("total_rss", 0) + stat.get("total_shmem", 0)

    def oom_kills(self) -> int:
        for path in (self._own / "memory.events", self._own / "memory.oom_control", Path("/proc/vmstat")):
            if "oom_kill" in (table := _table(path)):
                return table["oom_kill"]
        return 0


def _own_folder() -> Path:
    folders = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            folders[controllers] = path.lstrip("/")
    root, path = (
        (_ROOT / "memory", folders["memory"]) if "memory" in folders else (_ROOT, folders.get("", ""))
    )
    # Inside a container, the root is often the container's own group.
    return root / path if (root / path).is_dir() else root


def _limit_of(folder: Path) -> int | None:
    for name in ("memory.max", "memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            if (limit := int((folder / name).read_text())) < _UNLIMITED:
                return limit
    return None


def _table(path: Path) -> dict[str, int]:
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}
