"""A mirror of the working folder, so that neither run finds the files that the other wrote."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

_COPIED_DEPTH = 2
_MAX_ENTRIES = 1000
_LARGEST_COPY_BYTES = 256 * 1024**2
_ALL_COPIES_BYTES = 1024**3


def mirror_of(folder: Path, root: Path) -> Path:
    """Mirrors `folder` and its parents under `root` with symlinks, and copies the newest files in it."""
    for parent in folder.parents:
        _link_entries(parent, root / parent.relative_to("/"), skip={folder, *folder.parents}, depth=0)
    links = _link_entries(folder, here := root / folder.relative_to("/"), skip=set(), depth=_COPIED_DEPTH)
    room = _ALL_COPIES_BYTES
    # Newest first, because the script is most likely to overwrite the files that it wrote last time.
    for link in sorted(filter(os.path.isfile, links), key=os.path.getmtime, reverse=True):
        source, size = link.readlink(), link.stat().st_size
        if size <= min(room, _LARGEST_COPY_BYTES) and os.access(source, os.R_OK | os.W_OK):
            link.unlink()
            shutil.copy2(source, link)
            room -= size
    return here


def _link_entries(source: Path, target: Path, skip: set[Path], depth: int) -> list[Path]:
    target.mkdir(parents=True, exist_ok=True)
    links = []
    with contextlib.suppress(PermissionError):
        for entry in set(source.iterdir()) - skip:
            if depth and _is_small_folder(entry, target):
                links += _link_entries(entry, target / entry.name, skip, depth - 1)
            else:
                (target / entry.name).symlink_to(entry)
                links.append(target / entry.name)
    return links


def _is_small_folder(path: Path, target: Path) -> bool:
    if path.name.startswith(".") or path.is_symlink() or target.is_relative_to(path):
        return False
    try:
        with os.scandir(path) as entries:
            return next(itertools.islice(entries, _MAX_ENTRIES, None), None) is None
    except OSError:
        return False
