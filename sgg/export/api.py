"""Writing an export folder, and comparing it with the torch model."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from sgg.formats.given_objects import UNLABELLED, with_objects
from sgg.inference.export_folder import (
    FILES,
    FORMAT_VERSION,
    MANIFEST,
    Checksum,
    Manifest,
    Resizing,
    count_classes,
)
from sgg.inference.inputs import Input
from sgg.inference.onnx_pipeline import load_export
from sgg.inference.postprocess import PostprocessOptions
from sgg.inference.torch_pipeline import TorchPipeline
from sgg.io.atomic import atomic_path, output_errors, partial_path, remove
from sgg.io.guard import require_writable
from sgg.io.images import open_photo, sample_photo_path
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.structures.errors import ConfigError, OutputError
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

COMPARED = 20  # the best triplets of an image
TOLERANCE = 1e-3  # of a triplet's score
_AGREEING = 0.8  # the least share of them
_SAME_BOX = 0.5  # pixels
_GIVEN_BOXES = 8
_EVERYTHING = PostprocessOptions(
    top=None, max_repeats=None, keep_mirrored=True, min_object_score=0, max_objects=None
)


@dataclass(frozen=True)
class Difference:
    """How the export's triplets differ from torch's best ones, in one protocol."""

    compared: int = 0
    same: int = 0  # of those, the export has these, with the same boxes and names
    close: int = 0  # of those, these have the same score within `TOLERANCE`
    score: float = 0.0  # the largest difference among the same ones

    def __add__(self, other: "Difference") -> "Difference":
        counts = (self.compared + other.compared, self.same + other.same, self.close + other.close)
        return Difference(*counts, max(self.score, other.score))

    @property
    def is_rounding(self) -> bool:
        """Whether rounding explains it. A near tie can change one object, and so its triplets."""
        return self.close >= _AGREEING * self.compared

    @classmethod
    def of(cls, expected: SceneGraph, found: SceneGraph) -> "Difference":
        """Return how `found`, which has all its triplets, differs from the best of `expected`."""
        rows = expected.best_first(COMPARED)
        is_near = abs(expected.boxes[:, None] - found.boxes).max(2, initial=0) <= _SAME_BOX
        is_same = is_near & (expected.labels[:, None] == found.labels)
        ends = [is_same[expected.pairs[rows, end]][:, found.pairs[:, end]] for end in (0, 1)]
        matches = ends[0] & ends[1] & (expected.predicates[rows, None] == found.predicates)
        gaps = abs(expected.triplet_scores()[rows, None] - found.triplet_scores())
        nearest = gaps.min(1, where=matches, initial=np.inf)[matches.any(1)]
        close = int((nearest <= TOLERANCE).sum())
        return cls(len(rows), len(nearest), close, float(nearest.max(initial=0)))


def require_exporter() -> None:
    """Raise a `ConfigError` unless the extra `export` is installed."""
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise ConfigError(
            f"Exporting needs {' and '.join(missing)}. Install sgg's extra `export`: in its clone, "
            "pip install '.[export]'."
        )


def require_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse, before the long work, a folder that could not take an export."""
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder}: is a file. Name a folder for the export.")
    for name in FILES:
        require_writable(folder / name)
    if (folder / MANIFEST).exists() and not overwrite:
        raise OutputError(f"{folder}: holds an export. Choose another --out, or add --overwrite.")


def export(
    pipeline: TorchPipeline, folder: Path, photos: Sequence[Image.Image]
) -> dict[Protocol, Difference]:
    """Write a model's export, and return how it differs from the model on `photos`.

    An earlier export in `folder` stays whole until the new one has been written and has run.
    """
    from sgg.export.onnx_graphs import exportable_protocols, write_graphs

    detector = pipeline.model.detector
    if isinstance(detector, OpenVocabDetector) and detector.owl_vit.calibration:
        detector.use_fast_setting(low_precision=False)  # the export is compared to 1e-3
    protocols = exportable_protocols(pipeline.model, list(pipeline.validator.protocols))
    with output_errors(folder):
        staged = partial_path(folder / "export")
        try:
            staged.mkdir()
            logger.info("Exporting %s.", ", ".join(protocols))
            model, preprocessing = pipeline.model, pipeline.maker.preprocessing
            write_graphs(
                model, preprocessing, protocols, staged, has_attributes=pipeline.has_attributes
            )
            text = msgspec.json.format(msgspec.json.encode(_manifest(pipeline, staged)), indent=1)
            (staged / MANIFEST).write_bytes(text + b"\n")
            differences = compare(pipeline, staged, photos)
            _move(staged, folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    return differences


def compare(
    pipeline: TorchPipeline, folder: Path, photos: Sequence[Image.Image]
) -> dict[Protocol, Difference]:
    """Return how an export differs from its model in each protocol that the export has."""
    exported = load_export(folder, "cpu", {}, {})
    differences = dict.fromkeys(exported.validator.protocols, Difference())
    for photo in photos:
        for protocol, given in _inputs(pipeline, photo, list(differences)):
            # With a limit on its triplets, the torch model can leave most pairs unscored.
            (expected,) = pipeline.run([given], replace(_EVERYTHING, top=COMPARED))
            (found,) = exported.run([given], _EVERYTHING)
            differences[protocol] += Difference.of(expected.graph, found.graph)
    return differences


def sample_photos() -> list[Image.Image]:
    """Return a real photo that comes with matplotlib, upright and as a wide crop."""
    photo = open_photo(sample_photo_path())
    return [photo, photo.crop((0, 0, photo.width, photo.width * 3 // 4))]


def _inputs(
    pipeline: TorchPipeline, photo: Image.Image, protocols: Sequence[Protocol]
) -> Iterator[tuple[Protocol, Input]]:
    """Yield the photo as an input of each protocol. The given boxes and labels are random."""
    random, blank = np.random.default_rng(0), SceneGraph.empty("check")
    corners = np.sort(random.uniform(0, 1, (_GIVEN_BOXES, 2, 2)), axis=1) * photo.size
    labels = random.choice(names(pipeline.vocabulary.objects), _GIVEN_BOXES)
    for protocol in protocols:
        given = labels if protocol.gives_labels else [UNLABELLED] * _GIVEN_BOXES
        graph = with_objects(blank, corners.reshape(-1, 4), list(given))
        yield protocol, Input(graph if protocol.gives_boxes else blank, protocol.gives_boxes, photo)


def _manifest(pipeline: TorchPipeline, folder: Path) -> Manifest:
    thresholds, preprocessing = pipeline.thresholds, pipeline.maker.preprocessing
    if thresholds.min_object_score is None:
        thresholds = replace(thresholds, min_object_score=pipeline.model.detector.default_min_score)
    return Manifest(
        format="sgg-export",
        format_version=FORMAT_VERSION,
        resizing=Resizing(preprocessing.short_sides[0], preprocessing.longest_side),
        thresholds=thresholds,
        needs_pixels=pipeline.model.needs_pixels,
        has_attributes=pipeline.has_attributes,
        classifies_boxes=pipeline.classifies_boxes,
        optimize_on_load=not isinstance(pipeline.model.detector, OpenVocabDetector),
        files={path.name: Checksum.of(path) for path in sorted(folder.iterdir())},
        spelling=dict(pipeline.spelling),
        renames=dict(pipeline.validator.label_map.renames),
        class_counts=count_classes(pipeline.vocabulary),
        vocabulary=pipeline.vocabulary,
    )


def _move(staged: Path, folder: Path) -> None:
    """Move the files into place. The manifest is last, so a kill leaves no export that loads."""
    remove(folder / MANIFEST)
    for name in reversed(FILES):
        if (staged / name).exists():
            with atomic_path(folder / name) as partial:
                shutil.move(staged / name, partial)
        else:
            remove(folder / name)
