"""The graph file of videos, with the tracker's state beside it, so that a later run can resume."""

import io
import logging
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from sgg.formats.builtin.graph_file import encode_line
from sgg.inference.writers.graphs import GraphWriter
from sgg.io.atomic import atomic_path, remove
from sgg.io.guard import claim, reading_outputs, require_writable
from sgg.structures.errors import OutputError
from sgg.structures.graph import SceneGraph
from sgg.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MARK = b"sgg tracker "  # the state's first line is this and its version
_SECONDS_BETWEEN_SAVES = 2.0


@dataclass
class Progress:
    """How far a run has come."""

    identity: dict[str, str] = field(default_factory=dict)
    video: int = 0  # the position of the one in hand
    tracker: Tracker | None = None  # of that video
    damaged: list[str] = field(default_factory=list)  # the messages of earlier videos
    # What the graph file held at that moment.
    lines: int = 0
    size: int = 0
    checksum: int = 0


class TrackWriter(GraphWriter):
    """A resumable writer of tracked graphs.

    A frame's tracks depend on all before it, so a run goes back to the last saved `Progress`, and
    drops the lines that came after it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._state = self._hidden("tracker")
        self._saved = -_SECONDS_BETWEEN_SAVES

    def resume(self, identity: Mapping[str, str], *, overwrite: bool) -> Progress:
        """Return the progress of an earlier run, or a new one, and cut the file back to it."""
        with self._friendly_os_errors(), reading_outputs():
            self._open(identity, overwrite=overwrite)
            progress = self._load(overwrite)
            if progress and progress.identity == identity and self._begins_as(progress):
                frames = progress.tracker.taken if progress.tracker else progress.lines
                logger.info("%s: resuming after %d frames.", self.path, frames)
            else:
                if self._has_graphs():
                    logger.warning("%s: is not as its run left it, so it is made again.", self.path)
                remove(self._state)
                progress = Progress(dict(identity))
            with self._main.open("ab") as file:
                file.truncate(progress.size)
        return progress

    def extend(self, graphs: Iterable[SceneGraph], progress: Progress) -> None:
        """Append graphs, count them in `progress`, and save that now and then."""
        with self._friendly_os_errors(), self._main.open("ab") as file:
            for graph in graphs:
                line = encode_line(graph, self.path.parent)
                progress.size += file.write(line)
                progress.lines += 1
                progress.checksum = zlib.crc32(line, progress.checksum)
        if time.monotonic() - self._saved >= _SECONDS_BETWEEN_SAVES:
            self._save(progress)

    def close(self, progress: Progress) -> None:
        """Record that the run has ended, and leave the file under its own name."""
        self._save(progress)
        with self._friendly_os_errors():
            claim(self._main.resolve())  # it has grown
            self._zip()

    def _save(self, progress: Progress) -> None:
        # `resume` has asked the guard, whose ledger would grow with every save.
        with atomic_path(self._state, scratch=True) as partial:
            content = msgspec.msgpack.encode(progress, enc_hook=_array_to_bytes)
            partial.write_bytes(b"%b%d\n%b" % (_MARK, FORMAT_VERSION, content))
        self._saved = time.monotonic()

    def _load(self, overwrite: bool) -> Progress | None:
        saved = self._state.read_bytes() if require_writable(self._state).exists() else b""
        if not saved.startswith(_MARK):
            return None
        claim(self._state)
        version, _, content = saved.removeprefix(_MARK).partition(b"\n")
        if overwrite:
            return None
        if version != b"%d" % FORMAT_VERSION:
            raise OutputError(
                f"{self.path}: was begun by another version of sgg, whose tracker this one cannot "
                "continue. Use that version, or add --overwrite to start again."
            )
        with suppress(msgspec.DecodeError, EOFError):
            return msgspec.msgpack.decode(content, type=Progress, dec_hook=_array_from_bytes)
        return None

    def _begins_as(self, progress: Progress) -> bool:
        checksum, left = 0, progress.size
        with suppress(FileNotFoundError), self._main.open("rb") as file:
            while chunk := file.read(min(left, 1 << 20)):
                checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
        return (left, checksum) == (0, progress.checksum)


def _array_to_bytes(array: np.ndarray) -> bytes:
    np.save(content := io.BytesIO(), array, allow_pickle=False)
    return content.getvalue()


def _array_from_bytes(_: type, content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content), allow_pickle=False)
