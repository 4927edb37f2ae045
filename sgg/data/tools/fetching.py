"""Getting Visual Genome's files: from their addresses, a mirror, or a local copy."""

import logging
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import h5py
from tqdm import tqdm

from sgg.evaluation.zero_shot import read_zero_shot
from sgg.formats.builtin.vg150_side_files import IMAGE_INDEX, IndexEntry
from sgg.formats.catalog import ZERO_SHOT_FILE
from sgg.formats.vocabulary_file import read_vocabulary, vg150
from sgg.io.atomic import atomic_path, partial_path
from sgg.io.download import download
from sgg.io.hashing import file_digest
from sgg.io.text import read_json
from sgg.structures.errors import DataError, OutputError, SggError

logger = logging.getLogger(__name__)

_ORIGINAL = "https://raw.githubusercontent.com/KaihuaTang/Scene-Graph-Benchmark.pytorch/6f75881"
_LLM4SGG = (
    "https://huggingface.co/datasets/kb-kim/LLM4SGG/resolve/"
    "73ff29cb7587ab5cf011772e863172a6fa468000"
)
_STANFORD = "https://cs.stanford.edu/people/rak248/VG_100K_2"


@dataclass(frozen=True)
class Remote:
    """A file to download."""

    name: str
    base: str  # the address of its folder
    open: Callable[[Path], object]  # raises for a file that is not whole, or not of this kind
    sha256: str | None = None
    unpacks_to: str | None = None


def _open_annotations(path: Path) -> object:
    with h5py.File(path, "r", locking=False) as file:
        return file["boxes_1024"][()]


def _open_archive(path: Path) -> object:
    with zipfile.ZipFile(path) as archive:
        return _photos_in(archive)


ANNOTATIONS = (
    Remote(
        "VG-SGG-with-attri.h5",
        _LLM4SGG,
        _open_annotations,
        "ad52a01f8e6142bb7bc62d91f97dad1567f44772a23eac68d60a5b7766ffe4b1",
    ),
    Remote(
        "VG-SGG-dicts-with-attri.json",
        f"{_ORIGINAL}/datasets/vg",
        read_vocabulary,
        "1255873ae0250555f59d20f8d1e5a4bdf22b331119502c850f765173b6963ca1",
    ),
    Remote(IMAGE_INDEX, f"{_ORIGINAL}/datasets/vg", lambda path: read_json(path, list[IndexEntry])),
    Remote(
        ZERO_SHOT_FILE,
        f"{_ORIGINAL}/maskrcnn_benchmark/data/datasets/evaluation/vg",
        lambda path: read_zero_shot(path, vg150()),
        "3ab7a6a815da643902115adeb96f188bfe963938b31d74fa7719c764b98fb88a",
    ),
)
PHOTOS = (
    Remote("images.zip", _STANFORD, _open_archive, unpacks_to="VG_100K"),
    Remote("images2.zip", _STANFORD, _open_archive, unpacks_to="VG_100K_2"),
)


def fetch(remote: Remote, folder: Path, *, copy: Path | None, mirror: str | None) -> str:
    """Put one file in place, unless it is there.

    Args:
        remote: the file.
        folder: where it goes.
        copy: a local copy to use in place of a download.
        mirror: an address to use in place of the usual one.

    Returns:
        A few words on what was done.

    Raises:
        DataError: the download failed, or the file is damaged.
        OutputError: it cannot be written.
    """
    path = folder / remote.name
    if remote.unpacks_to:
        photos = folder / remote.unpacks_to
        if photos.is_dir() and (count := sum(1 for _ in photos.glob("*.jpg"))):
            return f"{photos} is there, with {count:,} photos"
        if copy or path.exists():
            return _unpack(copy or path, photos)
        _download(remote, path, mirror)
        try:
            done = _unpack(path, photos)
        except DataError:  # it is damaged; one that only lacked room stays for the next try
            path.unlink()
            raise
        path.unlink()
        return done
    if copy and not (path.exists() and path.samefile(copy)):
        outcome = _check_copy(remote, copy)
        with atomic_path(path) as partial:
            shutil.copyfile(copy, partial)
        return f"copied from {copy}; {outcome}"
    if path.exists():
        return f"is there; {_check_copy(remote, path)}"
    _download(remote, path, mirror)
    return "downloaded; " + ("its checksum matches" if remote.sha256 else "no checksum is known")


def find_copy(remote: Remote, given: Sequence[Path]) -> Path | None:
    """Return the file among the files and folders that the user gave, if it is there."""
    paths = (path / remote.name if path.is_dir() else path for path in given)
    return next((path for path in paths if path.name == remote.name and path.is_file()), None)


def _download(remote: Remote, path: Path, mirror: str | None) -> None:
    url = f"{(mirror or remote.base).rstrip('/')}/{remote.name}"
    download(url, known_hash=remote.sha256, destination=path, verify=lambda p: _verify(remote, p))


def _verify(remote: Remote, path: Path) -> None:
    try:
        remote.open(path)
    except (SggError, OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError("it is cut short, or another kind of file") from error


def _check_copy(remote: Remote, path: Path) -> str:
    """Verify a file that the user supplied, and describe the result.

    A different checksum only gives a warning.
    """
    try:
        _verify(remote, path)
    except ValueError as error:
        raise DataError(f"{path}: {error}. Remove it, and get it again.") from error
    if remote.sha256 is None:
        return "it opens, and no checksum is known"
    if (digest := file_digest(path)) == remote.sha256:
        return "its checksum matches"
    logger.warning("%s: its SHA-256 is %s, and the known copy's is %s", path, digest, remote.sha256)
    return "it opens, but is not the copy whose checksum is known"


def _photos_in(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    # Only base names are used, so no entry can land outside the folder.
    named = {PurePosixPath(m.filename.replace("\\", "/")).name: m for m in archive.infolist()}
    photos = {name: m for name, m in named.items() if name.endswith(".jpg") and name[0] != "."}
    if not photos:
        raise zipfile.BadZipFile("it holds no photos")
    return photos


def _unpack(path: Path, photos: Path) -> str:
    """Unpack an archive of photos. The folder appears only once it is complete."""
    try:
        partial = partial_path(photos)  # under this name, it is removed after a kill too
        with (
            zipfile.ZipFile(path) as archive,
            tempfile.TemporaryDirectory(partial.name, ".", partial.parent) as tmp,
        ):
            members, staged = _photos_in(archive), Path(tmp, photos.name)
            staged.mkdir()
            for name, member in tqdm(members.items(), photos.name, disable=None, unit="photo"):
                with archive.open(member) as packed, (staged / name).open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
            staged.replace(photos)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{path}: is damaged ({error}). Get it again.") from error
    except OSError as error:
        raise OutputError(f"{photos}: cannot be written ({error}). Make room for it.") from error
    return f"{len(members):,} photos unpacked to {photos}"
