"""Reading the frames of a video or of a folder, and writing a video."""

import math
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from sgg.io.atomic import atomic_path
from sgg.io.diagnosis import explain_content, require_accessible
from sgg.io.guard import note_input
from sgg.io.hashing import json_digest, portable_stamp
from sgg.io.image_paths import absolute, common_folder, find_photos, id_below
from sgg.io.images import MAX_PIXELS, VIDEO_SUFFIXES, open_photo
from sgg.structures.errors import ConfigError, DamagedVideo, OutputError, PhotoError
from sgg.structures.events import USUAL_FPS

# The container of each suffix that can be written. All hold H.264.
CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_SOUND = frozenset({".aac", ".flac", ".m4a", ".mka", ".mp3", ".ogg", ".opus", ".wav"})
_TICK = Fraction(1, 90_000)  # seconds; MPEG's clock, on which the usual rates fall exactly
_SLACK_SECONDS = 0.5  # by which a whole file may end before the length in its header


@dataclass(frozen=True)
class Frame:
    """One frame of a video. Its pixels are converted only if they are asked for."""

    id: str
    number: int  # from 0, among all frames of the video
    time: float  # seconds since the first frame
    open: Callable[[], Image.Image]  # returns it upright, in RGB
    path: Path | None = None  # if it is a file of its own


class Video:
    """A video file or a folder of frames, which can be read any number of times.

    Args:
        path: the file or the folder.
        fps: for a file, the maximum rate at which frames are sampled. For a folder, its frame rate.
        name: its id in graphs. The default is the last part of the path.

    Raises:
        SggError: it is missing, a folder has no images, or `fps` is not a positive number.
    """

    def __init__(self, path: Path, fps: float | None = None, name: str | None = None) -> None:
        require_accessible(path, PhotoError)
        if not path.is_file() and not path.is_dir():
            cause = "is a pipe or a device" if path.exists() else "no such file or folder"
            raise PhotoError(f"{path}: {cause}. Name a video file, or a folder of frames.")
        self.path, self.fps = path, checked_fps(fps)
        self.name = name or id_below(absolute(path).parent, absolute(path))
        self._photos = find_photos([path]).photos if path.is_dir() else None
        if self._photos == {}:
            raise PhotoError(f"{path}: has no images. Name a folder of frames, or a video file.")
        for file in self._files():
            note_input(file)

    def stamp(self) -> str:
        """Return a text that changes when the frames do."""
        return json_digest([self.name, self.fps, *map(portable_stamp, self._files())])

    def count(self) -> int | None:
        """Return about how many frames `frames` yields, if that is known without reading them.

        Raises:
            SggError: the file has no video stream, or PyAV is not installed.
        """
        if self._photos is not None:
            return len(self._photos)
        with suppress(require_pyav().FFmpegError), self._open() as container:
            stream, seconds = self._stream(container), (container.duration or 0) / 1e6
            count = stream.frames or round(seconds * (stream.average_rate or 0))
            return (min(count, math.ceil(seconds * self.fps)) if self.fps else count) or None
        return None

    def frames(self) -> Generator[Frame, None, None]:
        """Yield the frames in order.

        Raises:
            DamagedVideo: after the last frame before any damage.
            SggError: the file has no video stream, or PyAV is not installed.
        """
        if self._photos is not None:
            for number, name in enumerate(sorted(self._photos, key=natural_key)):
                path, time = self._photos[name], round(number / (self.fps or USUAL_FPS), 6)
                yield Frame(name, number, time, self._opener(path, number, time), path)
            return
        taken = -1
        for frame in self._decoded():
            # Matroska rounds times to milliseconds, which must not push a frame out of its slot.
            slot = math.floor((frame.time + 0.001) * self.fps) if self.fps else frame.number
            if slot > taken:
                taken = slot
                yield frame

    def _files(self) -> Iterable[Path]:
        return [self.path] if self._photos is None else self._photos.values()

    def _opener(self, path: Path, number: int, time: float) -> Callable[[], Image.Image]:
        def open_frame() -> Image.Image:
            try:
                return open_photo(path)
            except PhotoError as error:
                place = f"{self.path}: is damaged at {time:.2f} s (frame {number})"
                raise DamagedVideo(f"{place}. {error}") from error

        return open_frame

    def _open(self) -> Any:
        # A playlist under a video's name must not make FFmpeg open an address.
        options = {"protocol_whitelist": "file"}
        if self.path.suffix.lower() == ".avi":
            options["fflags"] = "+sortdts"  # reads by the index, and so skips no damage
        name = f"file:{self.path}"
        return require_pyav().open(name, container_options=options, metadata_errors="replace")

    def _decoded(self) -> Iterator[Frame]:
        av, number, time, step = require_pyav(), 0, 0.0, 0.0
        try:
            with self._open() as container:
                stream, start = self._stream(container), None
                for picture in _whole_pictures(container, stream):
                    if start is None and picture.time is not None:
                        start = picture.time - time - step
                    stated = -1 if picture.time is None else picture.time - start
                    # Raw streams have no times, and joined ones start theirs again.
                    time = stated if stated > time else time + step
                    step, frame_id = 1 / _rate(stream), f"{self.name}/{number:06}"
                    yield Frame(frame_id, number, round(time, 6), _upright(picture))
                    number += 1
                if not number:
                    raise _Damage("it has no frame")
        except (av.FFmpegError, _Damage) as error:
            if cause := not number and explain_content(self.path):
                raise PhotoError(f"{self.path}: {cause}") from error
            cause = error.strerror if isinstance(error, av.FFmpegError) else str(error)
            kept = f"The {number} frames before that were read"
            if not number:
                kept = "No frame was read; an MP4 or MOV file often has its index at the very end"
            raise DamagedVideo(
                f"{self.path}: is cut off or damaged at {time + step:.2f} s ({cause}). {kept}. "
                "Copy or export the video again."
            ) from error

    def _stream(self, container: Any) -> Any:
        cover = require_pyav().stream.Disposition.attached_pic
        streams = [each for each in container.streams.video if not each.disposition & cover]
        if not streams:
            kinds = " and ".join(sorted({each.type for each in container.streams} - {"video"}))
            raise PhotoError(
                f"{self.path}: has no video stream{f', only {kinds}' if kinds else ''}. "
                "Name a file with pictures in it."
            )
        best = container.streams.best("video")
        stream = best if best in streams else streams[0]
        if (decoder := stream.codec_context) is None:
            raise PhotoError(f"{self.path}: FFmpeg has no decoder for it. Export it as H.264.")
        if decoder.width * decoder.height > MAX_PIXELS:
            limit = MAX_PIXELS // 10**6
            raise PhotoError(f"{self.path}: has frames of over {limit} megapixels. Scale it down.")
        return stream


def find_videos(paths: Sequence[str], fps: float | None) -> list[Video]:
    """Return the videos that `paths` name, or none if they are images. With `fps`, a folder is one.

    Raises:
        SggError: some are videos and some are not, or a video is missing.
    """
    named = dict.fromkeys(map(Path, paths))
    others = [p for p in named if not is_video(p) and not (fps is not None and os.path.isdir(p))]  # noqa: PTH112
    if len(others) == len(named):
        return []
    if others:
        raise PhotoError(f"{others[0]}: is not a video, as the other paths are. Name it alone.")
    root = common_folder(absolute(path).parent for path in named)
    by_name = {id_below(root, absolute(path)): path for path in named}
    return [Video(path, fps, name) for name, path in by_name.items()]


class _Damage(Exception):
    """Damage in a video that FFmpeg would have ignored."""


def _whole_pictures(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the stream's pictures up to the first sign of damage, and then raise it."""
    end, has_begun, is_avi = 0.0, False, container.format.name == "avi"
    for packet in _packets(container):
        if stamps := [each for each in (packet.pts, packet.dts) if each is not None]:
            # Of any stream, since sound may outlast the pictures.
            end = max(end, float((max(stamps) + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != stream.index:
            continue
        # A recording of a broadcast starts anywhere, and means nothing before its first key frame.
        has_begun |= packet.is_keyframe
        with suppress(*() if has_begun else (_Damage, require_pyav().InvalidDataError)):
            if packet.is_corrupt:
                raise _Damage("a frame is incomplete")
            for picture in packet.decode():
                if picture.is_corrupt:
                    raise _Damage("a frame cannot be decoded")
                if is_avi:  # which has no times but those of decoding
                    picture.pts = picture.dts
                yield picture
    stated = (container.duration or 0) / 1e6
    if is_avi:  # FFmpeg shortens the duration of one that is cut off
        stated = float(stream.frames * stream.time_base)
    if end < stated - max(_SLACK_SECONDS, 1.5 / _rate(stream)):
        raise _Damage(f"it should last {stated:.2f} s")


def _packets(container: Any) -> Iterator[Any]:
    """Yield the packets. Matroska's reader skips a damaged part, and says so only in its log."""
    log, packets = require_pyav().logging, container.demux()
    if "matroska" not in container.format.name:
        yield from packets
        return
    while True:
        level, skips_repeats = log.get_level(), log.get_skip_repeated()
        log.set_level(log.ERROR)
        log.set_skip_repeated(False)
        try:
            with log.Capture() as errors:
                packet = next(packets, None)
        finally:
            log.set_level(level)
            log.set_skip_repeated(skips_repeats)
        for _, reader, message in errors:
            if "matroska" in reader:
                raise _Damage(message.strip().rstrip("."))
        if packet is None:
            return
        yield packet


def _rate(stream: Any) -> float:
    return float(stream.guessed_rate or stream.average_rate or USUAL_FPS)


def _upright(picture: Any) -> Callable[[], Image.Image]:
    def convert() -> Image.Image:
        image = picture.to_image()
        return image.rotate(picture.rotation, expand=True) if picture.rotation else image

    return convert


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield a function that adds a picture at a time in seconds. All get the first one's size."""
    av, kind = require_pyav(), container_of(path)
    with atomic_path(path) as partial, av.open(f"file:{partial}", "w", format=kind) as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20"})
        stream.time_base = stream.codec_context.time_base = _TICK
        stream.codec_context.max_b_frames = 0  # with uneven times, they garble the durations
        last = -1

        def add(image: Image.Image, time: float) -> None:
            nonlocal last
            if last < 0:  # 4:2:0, which every player takes, needs even sides
                stream.width, stream.height = (side + side % 2 for side in image.size)
            picture = av.VideoFrame.from_image(image)
            last = max(round(time / _TICK), last + 1)
            picture.pts, picture.time_base = last, _TICK
            container.mux(stream.encode(picture))

        yield add
        container.mux(stream.encode())


def container_of(path: Path) -> str:
    """Return FFmpeg's name for the kind of file that `video_writer` makes of `path`."""
    if path.suffix.lower() not in CONTAINERS:
        raise OutputError(f"{path}: this video format cannot be written. End the name in .mp4.")
    return CONTAINERS[path.suffix.lower()]


def is_video(path: str | os.PathLike[str]) -> bool:
    """Return whether a file has a video's suffix. Audio counts too, and gets its own error."""
    return Path(path).suffix.lower() in VIDEO_SUFFIXES | _SOUND and not os.path.isdir(path)  # noqa: PTH112


def natural_key(name: str) -> tuple[list[Any], str]:
    """Return a sort key under which "f2" comes before "f10"."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def checked_fps(fps: Any) -> float | None:
    """Return a frame rate as a float, or raise a `ConfigError` if it cannot be one."""
    if fps is not None and not (hasattr(fps, "__float__") and 0.001 <= float(fps) <= 10_000):
        raise ConfigError(f"fps is {fps!r}. Give frames per second, from 0.001 to 10,000.")
    return None if fps is None else float(fps)


def require_pyav() -> Any:
    """Return the optional module `av`, or raise a `ConfigError` that says how to install it."""
    try:
        import av
    except ImportError:
        raise ConfigError("Video files need the `video` extra. Run `pip install av`.") from None
    return av
