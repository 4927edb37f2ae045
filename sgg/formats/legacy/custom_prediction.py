"""The original's custom_prediction.json, with the custom_data_info.json beside it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.image_files import PhotoFinder, portable
from sgg.formats.legacy.dense_outputs import TRIPLETS_KEPT, LegacyDecoder
from sgg.formats.vocabulary_file import without_background
from sgg.io.images import photo_size
from sgg.io.text import Key
from sgg.structures.batch import Size
from sgg.structures.boxes import resized_size
from sgg.structures.errors import DataError, PhotoError
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary

INFO_FILE = "custom_data_info.json"

_START = re.compile(r'\{\s*"\d+"\s*:\s*\{\s*"(bbox|rel_)')
_KEYS = ("bbox_labels", "bbox_scores", "rel_pairs", "rel_all_scores")
_SLACK_PIXELS = 2
# Among this many detections, some box reaches this share of its image's width or height.
_MANY_BOXES, _MIN_REACH = 500, 0.9
_SIZE_HINT = "Give the run's INPUT.MIN_SIZE_TEST and MAX_SIZE_TEST with --test-size."


class _Info(msgspec.Struct):
    idx_to_files: list[str]
    ind_to_classes: list[str]
    ind_to_predicates: list[str]
    ind_to_attributes: list[str] = []


@FORMATS.register("custom-prediction")
class CustomPrediction(Format):
    usual_names = ("custom_prediction.json",)

    def recognises(self, source: Source) -> bool:
        return bool(_START.match(source.head))

    def read(self, source: Source) -> Contents:
        file = CustomFile(source)
        return Contents(file.predictions(), file.vocabulary)


class CustomFile:
    """A reader of custom_prediction.json."""

    def __init__(self, source: Source) -> None:
        path = source.beside(INFO_FILE)
        if path is None:
            raise DataError(
                f"{source.path}: holds numbers only, and {INFO_FILE}, which names its photos and "
                "classes, is not beside it. Copy that file from the same run."
            )
        info: _Info = source.json(_Info, path)
        self._source = source
        self._photos = [portable(name) for name in info.idx_to_files]
        names = info.ind_to_classes[1:], info.ind_to_predicates[1:], info.ind_to_attributes[1:]
        self.vocabulary = Vocabulary(*map(without_background, names))

    def predictions(
        self,
        keep: int = TRIPLETS_KEPT,
        identify: Callable[[str], tuple[str, Size | None]] = lambda name: (name, None),
    ) -> Iterator[SceneGraph]:
        """Yield graphs in the photos' own pixels.

        Args:
            keep: how many of an image's best triplets to keep, besides each pair's best.
            identify: gives the id, and the size if known, of a photo's path below the common
                folder.
        """
        finder, below = PhotoFinder(self._source), _below_common_folder(self._photos)
        test_size, reaches = self._source.options.test_size, list[float]()
        for entry, text in self._source.json(dict[Key, msgspec.Raw]).items():
            key = entry.text
            decoder = LegacyDecoder(self.vocabulary, f'{self._source.path}: entry "{key}"')
            if not (key.isdecimal() and int(key) < len(self._photos)):
                raise decoder.error(
                    f"{INFO_FILE} lists no such photo. Use the one of the same run."
                )
            try:
                fields = msgspec.json.decode(text, type=dict[str, Any])
            except msgspec.ValidationError as error:
                raise decoder.error(f"{error}. Correct that entry.") from error
            if missing := [name for name in _KEYS if name not in fields]:
                raise decoder.error(f"has no {missing[0]}. Give the file as the original wrote it.")
            image_id, size = identify(below[int(key)])
            photo = finder.find(self._photos[int(key)])
            keys = (*_KEYS, "bbox_attribute_scores")
            graph = decoder.prediction(fields, keys, keep, id=image_id, image=photo)
            if "resized_size" in fields:  # only our own files say so
                frame, size = (
                    _size(decoder, fields, name) for name in ("resized_size", "image_size")
                )
                yield _at_full_size(graph, frame, size)
            elif any(test_size):
                size = size or _size_of(photo, decoder)
                frame = resized_size(size, *test_size)
                reaches += self._reaches(graph, frame, key)
                self._source.count("images scaled back from --test-size {} {}".format(*test_size))
                yield _at_full_size(graph, frame, size)
            else:
                with suppress(PhotoError):  # boxes at full size need no photo
                    self._reaches(graph, size or photo_size(photo, upright=False), key)
                yield graph
        if len(reaches) >= _MANY_BOXES and max(reaches) < _MIN_REACH:
            cause = f"no box reaches past {max(reaches):.0%} of its photo, so all may be too small."
            self._source.warn("test-size", "all images", f"{cause} {_SIZE_HINT}")

    def _reaches(self, graph: SceneGraph, frame: Size, key: str) -> list[float]:
        """Return how far across `frame` each box ends, and warn of one that ends outside it."""
        ends = graph.boxes[:, 2:]
        if (ends > np.add(frame, _SLACK_PIXELS)).any():  # the original clips its boxes
            cause = "its boxes reach {:.0f} by {:.0f}, and do not fit a photo of {} by {}."
            message = f"{cause.format(*ends.max(0), *frame)} {_SIZE_HINT}"
            self._source.warn("test-size", f'entry "{key}"', message)
        return (ends / frame).max(1).tolist()


def _below_common_folder(photos: list[str]) -> list[str]:
    parts = [photo.split("/") for photo in photos]
    levels = zip(*(path[:-1] for path in parts), strict=False)
    shared = sum(1 for _ in takewhile(lambda folders: len(set(folders)) == 1, levels))
    return ["/".join(path[shared:]) for path in parts]


def _size(decoder: LegacyDecoder, fields: dict[str, Any], key: str) -> Size:
    width, height = decoder.array(fields.get(key), key, np.int64, 2).tolist()
    if min(width, height) < 1:
        raise decoder.error(f"{key} is {width} by {height}. Give a width and a height in pixels.")
    return width, height


def _size_of(photo: Path, decoder: LegacyDecoder) -> Size:
    try:
        return photo_size(photo, upright=False)  # the original ignores a rotation tag
    except PhotoError as error:
        raise decoder.error(
            f"its boxes are in a resized frame, and undoing that needs the photo's size. {error} "
            "--images names the photos' folder."
        ) from error


def _at_full_size(graph: SceneGraph, frame: Size, size: Size) -> SceneGraph:
    factors = np.tile(np.divide(size, frame), 2).astype(np.float32)
    return replace(graph, boxes=graph.boxes * factors, width=size[0], height=size[1])
