"""Object and relation features in HDF5: a group for each id, with `objects` and `relations`."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from sgg.inference.pipeline import Features
from sgg.inference.writers.graphs import Photos
from sgg.io.atomic import atomic_path
from sgg.io.guard import claim
from sgg.io.hashing import bytes_digest, portable_stamp, text_digest
from sgg.io.hdf5 import new_hdf5
from sgg.structures.errors import DataError, OutputError

if TYPE_CHECKING:
    import h5py

FORMAT_VERSION = 1
_TABLES = ("objects", "relations")
_EMBEDDINGS = "embeddings"  # a third table, where the detector gives them
DETECTOR_KEY = "MODEL.DETECTOR.NAME"
_DETECTOR = "sgg_detector"  # the attribute that holds it
_VERSION = "format_version"  # the attribute; a file without it is version 1
_RUN = "sgg_run"  # the attribute that tells one run's features from another's
_STAMP = "sgg_photo"  # of a group: the state of the image that it was made from


class FeatureFile:
    """A resumable writer of one run's features.

    A kill can ruin an open HDF5 file, so each image's rows wait in a file of their own.
    """

    def __init__(self, path: Path, identity: Mapping[str, str]) -> None:
        self.path = path
        self._run = bytes_digest([msgspec.json.encode(identity)])
        self._detector = identity.get(DETECTOR_KEY, "")
        self._waiting = path.with_name(f".{path.name}.parts")
        self._finished: dict[str, str] = {}  # stamps, by id

    def begin(self, photos: Photos, *, overwrite: bool) -> None:
        """Start or resume the file, or raise an `OutputError` if it holds another run's."""
        _require_distinct(photos)
        if _RUN in _read_header(self.path):
            claim(self.path.resolve())
        if overwrite:  # emptied now, so that the run can resume after a kill without that option
            with atomic_path(self.path) as partial, new_hdf5(partial) as file:
                self._write_header(file)
        elif self.path.exists():
            if self._stored_run() != self._run:
                raise OutputError(
                    f"{self.path}: exists, and does not hold features of this model with these "
                    "options. Choose another name, or add --overwrite."
                )
            with _open(self.path) as file:
                self._finished = {i: file[i].attrs.get(_STAMP) for i in photos if i in file}

    def has(self, image_id: str, photo: Path | None) -> bool:
        """Return whether an earlier run made the features of the image as it is now."""
        if self._part(image_id).exists():
            with np.load(self._part(image_id)) as rows:
                return str(rows[_STAMP]) == portable_stamp(photo)
        return self._finished.get(image_id) == portable_stamp(photo)

    def add(self, image_id: str, photo: Path | None, features: Features) -> None:
        """Store one image's features until `finish`."""
        with atomic_path(self._part(image_id), scratch=True) as partial, partial.open("wb") as file:
            tables = {name: rows for name, rows in vars(features).items() if rows is not None}
            np.savez(file, sgg_photo=portable_stamp(photo), **tables)

    def finish(self, ids: Iterable[str]) -> None:
        """Write the HDF5 file, with the features of these images."""
        with atomic_path(self.path) as partial, ExitStack() as stack:
            new = stack.enter_context(new_hdf5(partial))
            self._write_header(new)
            reusable = self._stored_run() == self._run
            old = stack.enter_context(_open(self.path)) if reusable else {}
            for image_id in ids:
                if self._part(image_id).exists():
                    with np.load(self._part(image_id)) as rows:
                        _write(new, image_id, rows, str(rows[_STAMP]))
                elif image_id in old:
                    _write(new, image_id, old[image_id], old[image_id].attrs.get(_STAMP, ""))
        shutil.rmtree(self._waiting, ignore_errors=True)

    def _write_header(self, file: "h5py.File") -> None:
        file.attrs[_VERSION] = FORMAT_VERSION
        file.attrs[_RUN] = self._run
        file.attrs[_DETECTOR] = self._detector

    def _stored_run(self) -> str | None:
        """Return the digest of the run that wrote the file, or None if it is no feature file."""
        header = _read_header(self.path)
        run, version = header.get(_RUN), header.get(_VERSION, 1)
        if not isinstance(version, Integral):  # another program's attribute of that name
            return None
        if int(version) > FORMAT_VERSION:
            raise OutputError(
                f"{self.path}: has format version {version}, and this sgg reads up to "
                f"{FORMAT_VERSION}. Upgrade sgg, choose another name, or add --overwrite."
            )
        return run

    def _part(self, image_id: str) -> Path:
        return self._waiting / f"{text_digest(self._run + image_id)}.npz"


def stored_detector(path: Path) -> str | None:
    """Return the registered detector of the model that wrote a feature file, if it is one."""
    header = _read_header(path)
    return header.get(_DETECTOR, "unrecorded") if _RUN in header else None


def _open(path: Path) -> "h5py.File":
    import h5py  # slow to import, and most runs write no features

    return h5py.File(path)


def _read_header(path: Path) -> dict[str, Any]:
    with suppress(OSError), _open(path) as file:
        return {key: file.attrs[key] for key in (_VERSION, _RUN, _DETECTOR) if key in file.attrs}
    return {}


def _write(file: "h5py.File", image_id: str, rows: Mapping[str, np.ndarray], photo: str) -> None:
    group = file.require_group(image_id)
    group.attrs[_STAMP] = photo
    for table in (*_TABLES, _EMBEDDINGS):
        if table in rows:
            group[table] = rows[table][()]


def _require_distinct(ids: Iterable[str]) -> None:
    """Refuse ids that collide in HDF5, which reads a name as a path: "a//b" is "a/b"."""
    taken: dict[str, str] = {}
    for image_id in ids:
        if "\0" in image_id:
            raise DataError(f"The id {image_id!r} holds a NUL, which HDF5 cannot. Change it.")
        parts = [part for part in image_id.split("/") if part not in ("", ".")]
        if (other := taken.setdefault("/".join(parts), image_id)) != image_id:
            raise _clash(other, image_id)
    for name, image_id in taken.items():
        parts = name.split("/")
        for depth in (depth for depth, part in enumerate(parts) if part in (*_TABLES, _EMBEDDINGS)):
            if (other := taken.get("/".join(parts[:depth]), image_id)) != image_id:
                raise _clash(other, image_id)


def _clash(first: str, second: str) -> DataError:
    return DataError(f"The ids {first!r} and {second!r} would share a name in HDF5. Change one.")
