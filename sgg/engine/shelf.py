"""A folder of tensor files that many processes share, and that may have a limit on its size."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from sgg.io.atomic import atomic_path, write_text

logger = logging.getLogger(__name__)

_SUFFIX = ".safetensors"
_ABANDONED_SECONDS = 3600  # a partial file of this age is that of a killed run


class TensorStore:
    """Holds `root/owner/key`. An entry is there whole, or not at all."""

    def __init__(self, root: Path, owner: str) -> None:
        self._root, self._folder = root, root / owner
        for partial in root.glob("*/.*.partial"):
            with suppress(OSError):  # another process was first
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()

    def get(self, key: str) -> dict[str, Tensor] | None:
        path = self._path(key)
        try:
            tensors = load_file(path)
        except FileNotFoundError:
            return None
        except (SafetensorError, OSError) as error:
            logger.warning("%s: is damaged (%s), and is computed again.", path, error)
            return None
        with suppress(OSError):  # it may be another user's
            os.utime(path)
        return tensors

    def put(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self._has_room(sum(tensor.nbytes for tensor in tensors.values())):
            # Copied, because a file cannot hold one piece of memory under two names.
            apart = {name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}
            with atomic_path(self._path(key)) as partial:
                partial.write_bytes(save(apart))

    def _has_room(self, size: int) -> bool:
        return True

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}{_SUFFIX}"


class LimitedShelf(TensorStore):
    """Makes room by removing what no run has used since this one began, other owners' first.

    What is in use stays: with a data set that does not fit, replacing it would never give a hit.
    """

    def __init__(self, root: Path, owner: str, limit: int) -> None:
        super().__init__(root, owner)
        self._limit, self._is_full = limit, False
        self._tally = root / "bytes"  # of all processes' entries
        self._lock = FileLock(root / "lock")
        with self._lock:
            found = {path: path.stat() for path in root.glob(f"*/*{_SUFFIX}")}
            write_text(self._tally, str(sum(status.st_size for status in found.values())))
        order = sorted(found, key=lambda path: (path.parent == self._folder, found[path].st_mtime))
        self._unused = [(path, found[path]) for path in reversed(order)]

    def _has_room(self, size: int) -> bool:
        size += 1024  # the file's header
        if self._is_full:
            return False
        with self._lock:
            used = int(self._tally.read_text(encoding="utf-8")) + size
            while used > self._limit and self._unused:
                path, before = self._unused.pop()
                with suppress(OSError):  # gone already, or open on Windows
                    if path.stat().st_mtime_ns == before.st_mtime_ns:
                        path.unlink()
                        used -= before.st_size
            self._is_full = used > self._limit
            write_text(self._tally, str(used - size if self._is_full else used))
        if self._is_full:
            logger.warning(
                "%s is full at %g GB, so the remaining photos' feature maps are computed at every "
                "step. Raise CACHE.MAPS_GB to keep them too.",
                *(self._root, self._limit / 1e9),
            )
        return not self._is_full
