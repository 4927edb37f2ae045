"""Detections that were made beforehand, and lie in files."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sgg.formats.api import read
from sgg.formats.given_objects import check_corners
from sgg.formats.joins import ImageIndex, JoinCheck
from sgg.formats.table import GraphTable
from sgg.models.detectors.base import Detector, DetectorSetup
from sgg.structures.batch import Batch, Origin, Size
from sgg.structures.boxes import scale_boxes
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import SceneGraph


class PrecomputedDetections(Detector):
    """Files of detections, read when first needed, so that a model can predict without them."""

    finds_objects = True

    def __init__(
        self, setup: DetectorSetup, files: Sequence[str], encoding: str, decimal: str | None
    ) -> None:
        super().__init__(setup.for_finder(", ".join(files)), self.NoOptions())
        self.files = tuple(files)
        self._encoding, self._decimal = encoding, decimal

    def check_images(self, image_ids: Collection[str]) -> None:
        labels = {label for table in self._tables for label in table.vocabulary.objects}
        self.setup.external.check_labels(sorted(labels), self.setup.name)

    def check_join(self, images: GraphTable, name: str) -> None:
        """Refuse images without detections, and warn if the files say other things of one."""
        check = JoinCheck(self._index, self.setup.name, name)
        sizes = np.concatenate([table.sizes for table in self._tables]).tolist()
        described = zip(images.ids, images.photos(), images.sizes.tolist(), strict=True)
        for row, (image_id, photo, size) in zip(self._rows([images]), described, strict=True):
            check.photos(image_id, row, photo)
            check.shapes(image_id, sizes[row], size)
        check.warn()

    def digest(self, tables: Iterable[GraphTable]) -> str:
        """Return a digest of these images' detections, whatever files and order they are in."""
        return GraphTable.of_graphs(map(self._graph, dict.fromkeys(self._rows(tables)))).digest()

    def find_in_batch(self, batch: Batch) -> list[SceneGraph]:
        """Return each image's detections, resized and flipped with it."""
        rows = self._find([(origin.id, origin.photo) for origin in batch.origins])
        return [self._placed(*each) for each in zip(rows, batch.origins, batch.sizes, strict=True)]

    def _rows(self, tables: Iterable[GraphTable]) -> list[int]:
        return self._find([pair for t in tables for pair in zip(t.ids, t.photos(), strict=True)])

    def _find(self, images: Sequence[tuple[str, Path | None]]) -> list[int]:
        """Return the row of each image's detections, given its id and its photo."""
        found = [(image_id, self._index.find(image_id, photo)) for image_id, photo in images]
        if missing := [image_id for image_id, rows in found if not rows]:
            ids = (image_id for table in self._tables for image_id in table.ids)
            raise DataError(
                f"{self.setup.name}: has no detections for the images {list_some(missing)}."
                f"{suggest(missing[0], ids)} Add a line with each one's id, with no "
                "objects if none were found."
            )
        if repeated := [image_id for image_id, rows in found if rows[1:]]:
            raise DataError(
                f"{self.setup.name}: has the images {list_some(repeated)} more than once. Keep one "
                "of each, or tell them apart by their photos' paths, under `image`."
            )
        return [rows[0] for _, rows in found]

    def _graph(self, row: int) -> SceneGraph:
        for table in self._tables:
            if row < len(table):
                break
            row -= len(table)
        return table[row]

    def _placed(self, row: int, origin: Origin, size: Size) -> SceneGraph:
        graph = self._graph(row)
        boxes = graph.boxes
        if graph.width and graph.height:  # the detector may have seen a smaller copy
            boxes = scale_boxes(boxes, (graph.width, graph.height), origin.full_size)
        return replace(graph, boxes=origin.place(boxes, size))

    @cached_property
    def _tables(self) -> list[GraphTable]:
        tables = []
        for file in self.files:
            source = read(file, encoding=self._encoding, decimal=self._decimal)
            # A folder's splits are read apart, so that each keeps its own ids.
            for part in map(source.part, source.splits) if source.path.is_dir() else [source]:
                tables.append(table := part.table())
                try:
                    for graph in table:
                        check_corners(graph)
                except DataError as error:
                    raise DataError(f"{file}: {error}") from error
        return tables

    @cached_property
    def _index(self) -> ImageIndex:
        ids = [image_id for table in self._tables for image_id in table.ids]
        return ImageIndex(ids, (photo for table in self._tables for photo in table.photos()))


def check_dataset(detector: Detector, images: GraphTable, name: str) -> None:
    """Refuse, before any long work, a data set on which the detector would fail."""
    if isinstance(listed := detector.setup.precomputed, PrecomputedDetections):
        listed.check_join(images, name)
    detector.check_images(images.ids)
