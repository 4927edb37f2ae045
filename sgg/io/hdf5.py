"""Writing an HDF5 file in a way that survives a full disk."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import h5py


class _DeferredErrorFile(io.FileIO):
    """A file that keeps a failed write's error in `error`, and does not raise it."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)  # its frames hold a view of HDF5's buffer
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


@contextmanager
def new_hdf5(path: Path) -> Iterator["h5py.File"]:
    """Yield a new HDF5 file. A failure to write it is raised as an `OSError` once it is closed.

    The HDF5 library cannot close a file after a failed write, and then crashes the process.
    """
    import h5py

    with _DeferredErrorFile(path, "w+") as stream:
        try:
            with h5py.File(stream, "w") as file:
                yield file
        finally:
            if stream.error:
                raise stream.error
