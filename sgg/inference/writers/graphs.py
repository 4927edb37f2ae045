"""A graph file that grows a line at a time, and that a later run can resume."""

import gzip
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock, Timeout

from sgg.formats.builtin.graph_file import encode_line
from sgg.io.atomic import atomic_path, lock_path, remove, write_text
from sgg.io.guard import claim, is_claimed, reading_outputs
from sgg.io.hashing import portable_stamp
from sgg.io.text import open_text, read_json
from sgg.runtime.world import join_parts, part_file
from sgg.structures.errors import DataError, OutputError, hint_for, list_some
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

Photos = Mapping[str, Path | None]  # by id, in the order of the output
_LINE_START = '{"id":"'
_START_AGAIN = "Choose another --out, or add --overwrite to start again."


class _Names(msgspec.Struct):
    id: str
    image: str | None = None


class _Line(NamedTuple):
    file: Path
    start: int
    end: int
    image: str | None


class GraphWriter:
    """A resumable writer of a graph file.

    Each process appends to a file of its own; the first one's is `path`, unless that is gzipped.
    Hidden files beside it record what made the graphs, and from which state of each image.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = self._hidden("run.json")
        self.failed = path.with_name(f"{path.name}.failed")  # lists the images that were skipped
        self._stamps = self._hidden("photos.json")
        self._zipped = path.suffix.lower() == ".gz"
        self._main = self._part(0)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the file's lock, or raise an `OutputError` if another run has it."""
        with ExitStack() as stack:
            with self._friendly_os_errors():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(lock_path(self._hidden("lock")), timeout=2))
                except Timeout:
                    raise OutputError(
                        f"{self.path}: another run is writing it. Stop it, or change --out."
                    ) from None
            yield

    def begin(
        self,
        identity: Mapping[str, str],
        photos: Photos,
        is_complete: Callable[[str, Path | None], bool] | None,
        *,
        overwrite: bool,
    ) -> set[str]:
        """Return the ids that earlier runs have finished. `is_complete` can reject any of them."""
        with self._friendly_os_errors(), reading_outputs():
            self._open(identity, overwrite=overwrite)
            lines = self._index()
            stamps = {image_id: portable_stamp(photo) for image_id, photo in photos.items()}
            before = read_json(self._stamps, dict[str, str]) if self._stamps.exists() else {}
            for image_id in [image_id for image_id in lines if image_id in photos]:
                line, photo = lines[image_id], photos[image_id]
                self._require_same_photo(image_id, line, photo)
                is_current = before.get(image_id) == stamps[image_id]
                if not is_current or (is_complete and not is_complete(image_id, photo)):
                    del lines[image_id]
            if others := [image_id for image_id in lines if image_id not in photos]:
                self._require_same_ids({i: lines[i] for i in others}, photos)
                logger.warning(
                    "%s: keeps %d graphs of images that this run was not given: %s.",
                    *(self.path, len(others), list_some(others)),
                )
            self._settle(lines, photos)
            write_text(self._stamps, msgspec.json.encode(before | stamps).decode())
        return lines.keys() & photos.keys()

    def recorded_identity(self) -> dict[str, str]:
        """Return the identity of the run whose graphs it holds; empty if it holds none."""
        if not self.record.is_file() or not self._has_graphs():
            return {}
        with reading_outputs():
            return read_json(self.record, dict[str, str])

    def append(self, graph: SceneGraph, rank: int) -> None:
        """Add a graph to the file of the process `rank`."""
        with self._friendly_os_errors(), self._part(rank).open("ab") as file:
            file.write(encode_line(without_non_utf8_path(graph), self.path.parent))

    def finish(self, photos: Photos) -> list[str]:
        """Leave one file, in the order of `photos`, and return its ids."""
        with self._friendly_os_errors():
            claim(self._main.resolve())  # it has grown
            ids = self._settle(self._index(), photos)
            self._zip()
        return ids

    def _open(self, identity: Mapping[str, str], *, overwrite: bool) -> None:
        """Take up an earlier run's files if they have this identity, or else start anew."""
        self._claim_earlier_run()
        if self._has_graphs() and not overwrite:
            self._require_same(identity)
        else:
            for file in {self.path, self._stamps, *self._parts()}:
                remove(file)
            write_text(self.record, msgspec.json.encode(identity).decode())
        if self._zipped and self.path.exists() and not self._main.exists():
            self._unzip()

    def _claim_earlier_run(self) -> None:
        """Tell the guard which files an earlier run left, as it may have been killed or copied."""
        for path in (self.record, self._stamps):
            with suppress(DataError):
                read_json(path, dict[str, str])
                claim(path)
        for path in (self.path, self.failed, *self._parts()) if is_claimed(self.record) else ():
            with suppress(DataError), open_text(path, "latin-1") as lines:
                start = lines.read(len(_LINE_START))
                if _LINE_START.startswith(start.replace(" ", "") if path == self.failed else start):
                    claim(path.resolve())

    def _has_graphs(self) -> bool:
        return any(file.exists() and file.stat().st_size for file in (self.path, *self._parts()))

    def _require_same(self, identity: Mapping[str, str]) -> None:
        if not self.record.is_file():
            raise OutputError(
                f"{self.path}: exists, and nothing says which model made it. {_START_AGAIN}"
            )
        before = read_json(self.record, dict[str, str])
        if changed := [key for key in identity | before if before.get(key) != identity.get(key)]:
            raise OutputError(
                f"{self.path}: holds the results of another model or other options (what differs: "
                f"{list_some(changed)}), and these would mix with them. {_START_AGAIN}"
            )

    def _require_same_photo(self, image_id: str, line: _Line, photo: Path | None) -> None:
        if photo and line.image and (self.path.parent / line.image).resolve() != photo.resolve():
            raise OutputError(
                f"{self.path}: its image {image_id} is {line.image}, and this run's is {photo}. "
                f"{_START_AGAIN}"
            )

    def _require_same_ids(self, others: Mapping[str, _Line], photos: Photos) -> None:
        """Naming a second folder, or a parent, gives the same images other ids."""
        ids = {photo.resolve(): image_id for image_id, photo in photos.items() if photo}
        for old, line in others.items():
            if new := line.image and ids.get((self.path.parent / line.image).resolve()):
                raise OutputError(
                    f"{self.path}: has the image {line.image} as {old}, and this run would add it "
                    f"again as {new}. Name the same paths as before. {_START_AGAIN}"
                )

    def _index(self) -> dict[str, _Line]:
        """Return where each id's line lies. A damaged line is left out, and so made again."""
        lines: dict[str, _Line] = {}
        for file in filter(Path.exists, dict.fromkeys([self._main, *self._parts()])):
            start = 0
            with file.open("rb") as stream:
                for text in stream:
                    end = start + len(text)
                    if names := _names_in(text):
                        lines.setdefault(names.id, _Line(file, start, end, names.image))
                    else:
                        logger.warning("%s: dropped an incomplete line.", file)
                    start = end
        return lines

    def _settle(self, lines: Mapping[str, _Line], photos: Photos) -> list[str]:
        """Make the first file hold exactly `lines`, in order, and remove the others."""
        ids = [*(i for i in lines if i not in photos), *(i for i in photos if i in lines)]
        ordered = [lines[image_id] for image_id in ids]
        if not self._holds_exactly(ordered):
            join_parts(self._main, [(line.file, line.start, line.end) for line in ordered])
        for part in set(self._parts()) - {self._main}:
            part.unlink()
        return ids

    def _holds_exactly(self, lines: list[_Line]) -> bool:
        if not self._main.exists() or any(line.file != self._main for line in lines):
            return False
        starts = [*(line.start for line in lines), self._main.stat().st_size]
        return starts == [0, *(line.end for line in lines)]

    def _zip(self) -> None:
        if self._zipped:
            with (
                atomic_path(self.path) as partial,
                partial.open("wb") as plain,
                gzip.GzipFile("", "wb", 6, plain, 0) as zipped,
                self._main.open("rb") as lines,
            ):
                shutil.copyfileobj(lines, zipped)
            self._main.unlink()

    def _unzip(self) -> None:
        with (
            atomic_path(self._main) as partial,
            open_text(self.path) as lines,
            partial.open("w", encoding="utf-8", newline="") as plain,
        ):
            shutil.copyfileobj(lines, plain)

    def _hidden(self, suffix: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{suffix}")

    def _part(self, rank: int) -> Path:
        return part_file(self.path, rank) if rank or self._zipped else self.path

    def _parts(self) -> list[Path]:
        pattern = re.compile(re.escape(self._hidden("part").name) + r"\d+")
        return sorted(file for file in self.path.parent.iterdir() if pattern.fullmatch(file.name))

    @contextmanager
    def _friendly_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"{self.path}: cannot be written ({error.strerror or error}). "
                f"{hint_for(error, 'Fix this.')} Then run the same command to resume."
            ) from error


def without_non_utf8_path(graph: SceneGraph) -> SceneGraph:
    """Return the graph, less a path that a UTF-8 file cannot hold."""
    try:
        str(graph.image).encode()
    except UnicodeEncodeError:
        logger.warning("image %s: its path is not UTF-8, so its graph names no file.", graph.id)
        return replace(graph, image=None)
    return graph


def _names_in(line: bytes) -> _Names | None:
    try:
        return msgspec.json.decode(line, type=_Names) if line.endswith(b"\n") else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
