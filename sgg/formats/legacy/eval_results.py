"""The original's eval_results.pytorch, which holds a test run's ground truth and predictions."""

import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.image_files import PhotoFinder, portable
from sgg.formats.legacy.dense_outputs import TRIPLETS_KEPT, LegacyDecoder
from sgg.formats.vocabulary_file import vg150
from sgg.io.text import read_start
from sgg.io.torch_files import load_torch_file
from sgg.structures.errors import DataError
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

_BOX_LIST = "maskrcnn_benchmark.structures.bounding_box.BoxList"
_PREDICTION_KEYS = (
    "pred_labels",
    "pred_scores",
    "rel_pair_idxs",
    "pred_rel_scores",
    "pred_attributes",
)


class _BoxList:
    """A stand-in for the original's class, which takes its pickled attributes and runs no code."""

    bbox: Any = None
    size: Any = None
    mode: Any = None
    extra_fields: Any = None


class _VisualInfo(msgspec.Struct):
    img_file: str


@FORMATS.register("eval-results")
class EvalResults(Format):
    """The format, whose graphs are the file's predictions."""

    def recognises(self, source: Source) -> bool:
        is_torch = source.magic.startswith((b"PK\x03\x04", b"\x80"))
        return is_torch and b"groundtruths" in read_start(source.path, 2**20)

    def read(self, source: Source) -> Contents:
        results = ResultsFile(source)
        return Contents(results.predictions(), results.vocabulary)


class ResultsFile:
    """A reader of the ground truth and the predictions in eval_results.pytorch.

    The file names no image. Ids come from the photos in visual_info.json beside it, or are
    positions.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.vocabulary = source.options.vocabulary or vg150()

    def truths(self) -> Iterator[SceneGraph]:
        for decoder, header, fields in self._entries("groundtruths"):
            objects = decoder.objects(fields["bbox"], fields.get("labels"), "labels")
            key = "relation_tuple"
            relations = decoder.array(fields.get(key, ()), key, np.int64, -1, 3)
            decoder.check_pairs(relations[:, :2], key, len(objects["boxes"]))
            predicates = decoder.named(relations[:, 2], key, self.vocabulary.predicates)
            yield SceneGraph(**header, **objects, pairs=relations[:, :2], predicates=predicates)

    def predictions(self, keep: int | None = TRIPLETS_KEPT) -> Iterator[SceneGraph]:
        for decoder, header, fields in self._entries("predictions"):
            yield decoder.prediction(fields, _PREDICTION_KEYS, keep, **header)

    @cached_property
    def _content(self) -> dict[str, list[_BoxList]]:
        path = self._source.path
        content = load_torch_file(path, [(_BoxList, _BOX_LIST)])
        for key in ("groundtruths", "predictions"):
            entries = content.get(key) if isinstance(content, dict) else None
            if not isinstance(entries, list) or not all(isinstance(e, _BoxList) for e in entries):
                raise DataError(f"{path}: has no list of {key}. Give the original's own file.")
        if self._source.options.vocabulary is None:
            logger.info("%s holds numbers only, and is read with VG150's names.", path)
        return content

    @cached_property
    def _photos(self) -> list[str] | None:
        path = self._source.beside("visual_info.json")
        if path is None:
            return None
        photos = [portable(info.img_file) for info in self._source.json(list[_VisualInfo], path)]
        if len(photos) != (images := len(self._content["groundtruths"])):
            raise DataError(
                f"{path}: lists {len(photos):,} images, but {self._source.path.name} has "
                f"{images:,}. They are from different runs, so move one of them away."
            )
        return photos

    def _entries(self, key: str) -> Iterator[tuple[LegacyDecoder, dict[str, Any], dict[str, Any]]]:
        entries, finder = self._content[key], PhotoFinder(self._source)
        if len(entries) > len(self._content["groundtruths"]):
            raise DataError(f"{self._source.path}: has more predictions than images. Test again.")
        for position, entry in enumerate(entries):
            decoder = LegacyDecoder(self.vocabulary, f"{self._source.path}: {key}[{position}]")
            if entry.mode != "xyxy" or not isinstance(entry.extra_fields, dict):
                raise decoder.error("is not a list of xyxy boxes. Give the original's own file.")
            width, height = decoder.array(entry.size, "size", np.int64, 2).tolist()
            photo: Path | None = None
            image_id = str(position)
            if self._photos:
                photo = finder.find(self._photos[position])
                image_id = PurePosixPath(self._photos[position]).stem
            header = {"id": image_id, "image": photo, "width": width, "height": height}
            yield decoder, header, {**entry.extra_fields, "bbox": entry.bbox}
