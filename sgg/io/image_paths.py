"""Finding the photos under the files and folders that a user names."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sgg.io.diagnosis import require_accessible
from sgg.io.images import HEIC_SUFFIXES
from sgg.structures.errors import PhotoError

PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}
    | {".avif", ".jp2", ".ppm", ".pgm", *HEIC_SUFFIXES}
)
# Goes before a drawing's suffix, so that a drawing never replaces a photo or is taken for one.
DRAWING_MARK = ".graph"


@dataclass(frozen=True)
class FoundPhotos:
    """The result of `find_photos`."""

    photos: dict[str, Path]  # absolute paths by id, sorted by id
    strays: list[Path]  # skipped files: hidden, drawings, or without a photo's suffix


def find_photos(paths: Iterable[str | os.PathLike[str]]) -> FoundPhotos:
    """Return the photos among `paths` and in their folders, at any depth, each once.

    An id is the path below the common parent of `paths`, which for one folder is that folder.
    A file that is named directly counts as a photo whatever its suffix.
    """
    named = [absolute(path) for path in paths]
    photos: set[Path] = set()
    others: set[Path] = set()
    for path in named:
        require_accessible(path, PhotoError)
        if path.is_dir():
            for file in _files_below(path, frozenset()):
                (photos if _is_photo(file, path) else others).add(file)
        elif path.exists():
            photos.add(path)
        else:
            raise PhotoError(f"{path}: no such file or folder. Check the path.")
    root = common_folder(named)
    by_id = sorted((id_below(root, path), path) for path in photos)
    return FoundPhotos(dict(by_id), sorted(others - photos))


def absolute(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path. Unlike `resolve`, this keeps the name of a symbolic link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def common_folder(paths: Iterable[str | os.PathLike[str]]) -> Path:
    """Return the deepest folder that is or holds each path. If there is none, return "."."""
    folders = [p if os.path.isdir(p) else p.parent for p in map(absolute, paths)]  # noqa: PTH112
    try:
        return Path(os.path.commonpath(folders))
    except ValueError:  # there are no paths, or they lie on two of Windows' drives
        return Path()


def _files_below(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield the files at any depth. Links to folders are followed, unless they form a loop."""
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        with os.scandir(folder) as listing:
            entries = [(Path(entry.path), _is_folder(entry)) for entry in listing]
    except OSError as error:
        raise PhotoError(
            f"{folder}: cannot be listed ({error.strerror}). Make it readable, or move it away."
        ) from error
    for path, is_folder in entries:
        if is_folder:
            yield from _files_below(path, ancestors | {real})
        else:
            yield path


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link in a loop, which is reported if it has a photo's name
        return False


def _is_photo(file: Path, folder: Path) -> bool:
    # Hidden ones are caches: macOS's "._photo.jpg", ".thumbnails/", ".ipynb_checkpoints/".
    hidden = any(part.startswith(".") for part in file.parts[len(folder.parts) :])
    is_drawing = file.name.endswith((f"{DRAWING_MARK}.png", f"{DRAWING_MARK}.jpg"))
    return file.suffix.lower() in PHOTO_SUFFIXES and not hidden and not is_drawing


def id_below(root: Path, photo: Path) -> str:
    """Return the id of a photo: its path below `root`, or all of it if it lies elsewhere."""
    relative = photo.relative_to(root) if photo.is_relative_to(root) else photo
    # A name that is not UTF-8 could not be written to a graph file as it stands.
    return os.fsencode(relative.as_posix()).decode("utf-8", "backslashreplace")
