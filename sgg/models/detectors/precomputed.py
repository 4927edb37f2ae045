"""Detections that were made beforehand, and lie in files."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from sgg.formats.api import read
from sgg.formats.table import GraphTable
from sgg.models.detectors.base import Detector, DetectorSetup
from sgg.models.detectors.external import check_corners
from sgg.structures.batch import Batch, Origin, Size
from sgg.structures.boxes import scale_boxes
from sgg.structures.errors import DataError, list_some, suggest
from sgg.structures.graph import SceneGraph


class PrecomputedDetections(Detector):
    """Files of detections, read when first needed, so that a model can predict without them."""

    finds_objects = True

    def __init__(self, setup: DetectorSetup, files: Sequence[str], encoding: str) -> None:
        super().__init__(setup.for_finder(", ".join(files)), self.NoOptions())
        self.files = tuple(files)
        self._encoding = encoding

    def check_images(self, image_ids: Collection[str]) -> None:
        self._require(image_ids)
        labels = {label for table in self._tables for label in table.vocabulary.objects}
        self.setup.external.check_labels(sorted(labels), self.setup.name)

    def digest(self, image_ids: Sequence[str]) -> str:
        """Return a digest of these images' detections, whatever files and order they are in."""
        self._require(image_ids)
        places = (self._places[image_id] for image_id in dict.fromkeys(image_ids))
        return GraphTable.of_graphs(table[row] for table, row in places).digest()

    def _require(self, image_ids: Iterable[str]) -> None:
        if missing := [image_id for image_id in image_ids if image_id not in self._places]:
            raise DataError(
                f"{self.setup.name}: has no detections for the images {list_some(missing)}."
                f"{suggest(missing[0], self._places)} Add a line with each one's id, with no "
                "objects if none were found."
            )

    def find_in_batch(self, batch: Batch) -> list[SceneGraph]:
        """Return each image's detections, resized and flipped with it."""
        self._require(origin.id for origin in batch.origins)
        return [self._placed(*image) for image in zip(batch.origins, batch.sizes, strict=True)]

    def _placed(self, origin: Origin, size: Size) -> SceneGraph:
        table, row = self._places[origin.id]
        graph = table[row]
        boxes = graph.boxes
        if graph.width and graph.height:  # the detector may have seen a smaller copy
            boxes = scale_boxes(boxes, (graph.width, graph.height), origin.full_size)
        return replace(graph, boxes=origin.place(boxes, size))

    @cached_property
    def _tables(self) -> list[GraphTable]:
        tables = [read(file, encoding=self._encoding).table() for file in self.files]
        for file, table in zip(self.files, tables, strict=True):
            try:
                for graph in table:
                    check_corners(graph)
            except DataError as error:
                raise DataError(f"{file}: {error}") from error
        return tables

    @cached_property
    def _places(self) -> Mapping[str, tuple[GraphTable, int]]:
        places: dict[str, tuple[GraphTable, int]] = {}
        for file, table in zip(self.files, self._tables, strict=True):
            for row, image_id in enumerate(table.ids):
                if image_id in places:
                    raise DataError(
                        f"{file}: image {image_id} is in an earlier file of DATASETS.DETECTIONS "
                        "too. Keep one, or give the images different ids."
                    )
                places[image_id] = (table, row)
        return places
