"""The original's Visual Genome files: an HDF5 file, a dictionary, and an index of images."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from sgg.formats.base import FORMATS, SPLITS, Contents, Source, Splits, WritableFormat
from sgg.formats.builtin.vg150_files import (
    FRAME,
    POOL,
    TEST,
    VALIDATION_ROWS,
    Vg150Files,
)
from sgg.formats.builtin.vg150_side_files import IMAGE_INDEX, PHOTO_FOLDERS, IndexEntry, find_photos
from sgg.formats.catalog import dictionary_name
from sgg.formats.image_files import PhotoFinder, has_photo_suffix
from sgg.formats.table import GraphTable
from sgg.formats.writing import noting_losses
from sgg.io.atomic import atomic_path, output_errors
from sgg.io.guard import require_writable
from sgg.io.hdf5 import new_hdf5
from sgg.io.images import place_as_jpeg
from sgg.structures.boxes import clip
from sgg.structures.errors import DataError, OutputError, list_some
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_ANNOTATIONS = "VG-SGG-with-attri.h5"
_ATTRIBUTE_SLOTS = 10


@FORMATS.register("vg150")
class Vg150(WritableFormat):
    usual_names = (_ANNOTATIONS, "*.h5")
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        return source.magic.startswith(b"\x89HDF")

    def splits(self, source: Source) -> tuple[str, ...]:
        return SPLITS

    def read(self, source: Source) -> Contents:
        files = Vg150Files(source)
        return Contents(_graphs(files), files.vocabulary)

    def outputs(self, path: Path) -> tuple[Path, ...]:
        annotations = path if path.suffix == ".h5" else path / _ANNOTATIONS
        beside = (dictionary_name(annotations.name), IMAGE_INDEX)
        return annotations, *map(annotations.with_name, beside)

    def write(self, path: Path, splits: Splits, vocabulary: Vocabulary | None) -> None:
        if unknown := splits.keys() - set(SPLITS):
            raise DataError(f"VG150 files have the splits {', '.join(SPLITS)}, not {min(unknown)}.")
        # The original takes the first images of the pool for validation.
        val, train, test = (list(splits.get(split, ())) for split in ("val", "train", "test"))
        graphs = _with_file_ids(list(noting_losses([*val, *train, *test], ("crowds",), path)), path)
        if unsized := [graph.id for graph in graphs if not (graph.width and graph.height)]:
            raise DataError(f"VG150 files need sizes. Give those of images {list_some(unsized)}.")
        used = Vocabulary.of_graphs(graphs)
        vocabulary = (vocabulary or used).union(Vocabulary((), (), used.attributes))
        table = GraphTable.of_graphs(graphs, vocabulary)
        arrays = _arrays(table)
        arrays["split"] = np.array([POOL] * (len(val) + len(train)) + [TEST] * len(test), np.int32)
        arrays["attributes"] = _attribute_numbers(graphs, vocabulary)
        entries = [IndexEntry(_as_number(g.id), g.width or 0, g.height or 0) for g in graphs]
        listed = msgspec.json.encode(entries)
        for output in self.outputs(path):
            require_writable(output)
        _require_own_index(self.outputs(path)[0], listed)
        _place_photos(graphs, self.outputs(path)[0].parent / PHOTO_FOLDERS[0])
        with ExitStack() as stack:
            annotations, dictionary, index = (
                stack.enter_context(atomic_path(output)) for output in self.outputs(path)
            )
            with output_errors(self.outputs(path)[0]), new_hdf5(annotations) as file:
                file.update(arrays)
                file.attrs[VALIDATION_ROWS] = len(val)
            dictionary.write_bytes(msgspec.json.encode(_dictionary(graphs, vocabulary)))
            index.write_bytes(listed)


def _with_file_ids(graphs: list[SceneGraph], path: Path) -> list[SceneGraph]:
    """Return the graphs with ids that name files inside the photo folder, as the format needs.

    A CSV's ids are often paths such as ../photos/a.jpg. That id becomes photos/a.jpg.
    """
    ids = [_inside_folder(graph.id) for graph in graphs]
    changed = {graph.id: new for graph, new in zip(graphs, ids, strict=True) if graph.id != new}
    counts = Counter(ids)
    unfit = [graph.id for graph, new in zip(graphs, ids, strict=True) if not _is_file_name(new)]
    unfit += (old for old, new in changed.items() if counts[new] > 1)
    if unfit:
        raise DataError(
            f"{path}: each VG150 id names its own file below {PHOTO_FOLDERS[0]}, and these ids "
            f"cannot: {list_some([repr(name[:60]) for name in unfit])}. Change them."
        )
    if changed:
        logger.warning(
            "%s: ids that lead out of %s are shortened, such as %r to %r (images: %d).",
            *(path, PHOTO_FOLDERS[0], *next(iter(changed.items())), len(changed)),
        )
    return [replace(g, id=changed[g.id]) if g.id in changed else g for g in graphs]


def _inside_folder(image_id: str) -> str:
    """Return an id without any leading slash or "..", or else unchanged."""
    steps = re.split(r"[/\\]", image_id)
    kept = [step for step in steps if step not in ("", "..")]
    return image_id if kept == steps else "/".join(kept)


def _is_file_name(image_id: str) -> bool:
    longest = max(len(step.encode(errors="replace")) for step in re.split(r"[/\\]", image_id))
    return 0 < longest <= 255 - len(".jpg") and "\0" not in image_id


def _require_own_index(annotations: Path, listed: bytes) -> None:
    """Refuse to change an index of images that another data set in the folder depends on."""
    index = annotations.with_name(IMAGE_INDEX)
    if not index.is_file() or index.read_bytes() == listed:
        return
    for other in sorted({*index.parent.glob("*.h5"), *index.parent.glob("*.hdf5")} - {annotations}):
        with suppress(OSError), h5py.File(other, "r", locking=False) as file:
            if "img_to_first_box" in file:
                raise OutputError(
                    f"{index}: lists the images of {other.name}, and new ones would break that "
                    "data set. Write to another folder."
                )


def _graphs(files: Vg150Files) -> Iterator[SceneGraph]:
    known = files.vocabulary
    labels, predicates = names(known.objects), names(known.predicates)
    photos = find_photos(files.source, files.index[0].image_id if files.index else "")
    for row in files.rows():
        image_id, width, height = str(row.entry.image_id).strip(), row.entry.width, row.entry.height
        scaled = row.corners.astype(np.float64) / FRAME * max(width, height)
        attributes = tuple(
            tuple(known.attributes[number - 1] for number in numbers if number)
            for numbers in row.attributes.tolist()
        )
        yield SceneGraph(
            id=image_id,
            image=_photo(image_id, photos),
            width=width,
            height=height,
            boxes=clip(scaled.astype(np.float32), width, height),
            labels=labels[row.labels - 1],
            pairs=row.pairs,
            predicates=predicates[row.predicates - 1],
            attributes=attributes if row.attributes.shape[1] else None,
        )


def _photo(image_id: str, photos: PhotoFinder) -> Path:
    if has_photo_suffix(image_id):  # the writer adds .jpg even to such an id, as the original does
        return photos.find_any(f"{image_id}.jpg", image_id)
    return photos.find_by_id(image_id)


def _as_number(image_id: str) -> int | str:
    plain = image_id.isdecimal() and len(image_id) < 16 and str(int(image_id)) == image_id
    return int(image_id) if plain else image_id


def _arrays(table: GraphTable) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {}
    for name, column in (("box", "boxes"), ("rel", "pairs")):
        counts = table.counts(column)
        ends = counts.cumsum()
        arrays[f"img_to_first_{name}"] = np.where(counts, ends - counts, -1).astype(np.int32)
        arrays[f"img_to_last_{name}"] = np.where(counts, ends - 1, -1).astype(np.int32)
    first_boxes = np.repeat(arrays["img_to_first_box"], table.counts("pairs"))
    arrays["relationships"] = table.column("pairs") + first_boxes[:, None]
    for name in ("labels", "predicates"):
        arrays[name] = table.column(name).astype(np.int64)[:, None] + 1
    boxes = table.column("boxes")
    if (inverted := np.flatnonzero(~(boxes[:, 2:] >= boxes[:, :2]).all(axis=1))).size:
        images = [table.ids[image] for image in np.unique(table.images_of("boxes")[inverted])]
        raise DataError(f"VG150 files cannot hold inverted boxes. Correct {list_some(images)}.")
    sizes = table.sizes[table.images_of("boxes")]
    inside = np.clip(boxes, 0, np.tile(sizes, 2))
    if clipped := np.count_nonzero((inside != boxes).any(axis=1)):
        logger.info("boxes clipped to their photo: %d", clipped)
    for frame in (FRAME, FRAME // 2):
        arrays[f"boxes_{frame}"] = _centres(inside * frame / sizes.max(axis=1, keepdims=True))
    return arrays


def _centres(corners: NDArray[np.float64]) -> NDArray[np.int32]:
    whole = np.rint(corners).astype(np.int32)
    sides = np.maximum(whole[:, 2:] - whole[:, :2], 1)
    # Rounded up, because the reader truncates: this gives the corner back exactly.
    return np.hstack([whole[:, :2] + (sides + 1) // 2, sides])


def _attribute_numbers(graphs: Sequence[SceneGraph], vocabulary: Vocabulary) -> NDArray[np.int64]:
    number_of = vocabulary.attribute_ids
    rows = [row for graph in graphs for row in graph.attributes or [()] * len(graph.boxes)]
    numbers = np.zeros((len(rows), _ATTRIBUTE_SLOTS), np.int64)
    for position, row in enumerate(rows):
        numbers[position, : len(row)] = [number_of[name] for name in row[:_ATTRIBUTE_SLOTS]]
    if lost := sum(len(row[_ATTRIBUTE_SLOTS:]) for row in rows):
        logger.warning("attributes left out, past an object's tenth: %d", lost)
    return numbers


def _dictionary(graphs: Sequence[SceneGraph], vocabulary: Vocabulary) -> dict[str, Any]:
    attributes = (row for graph in graphs for row in graph.attributes or ())
    dictionary: dict[str, Any] = {}
    for kind, count_key, listed, used in (
        ("label", "object_count", vocabulary.objects, (graph.labels for graph in graphs)),
        ("predicate", "predicate_count", vocabulary.predicates, (g.predicates for g in graphs)),
        ("attribute", "attribute_count", vocabulary.attributes, attributes),
    ):
        counts = Counter(chain.from_iterable(used))
        dictionary[f"{kind}_to_idx"] = {name: n for n, name in enumerate(listed, start=1)}
        dictionary[f"idx_to_{kind}"] = dict(enumerate(listed, start=1))
        dictionary[count_key] = {name: counts[name] for name in listed}
    return dictionary


def _place_photos(graphs: Sequence[SceneGraph], folder: Path) -> None:
    absent = 0
    for graph in graphs:
        if graph.image and graph.image.is_file():
            place_as_jpeg(graph.image, folder / f"{graph.id}.jpg")
        else:
            absent += 1
    if absent:
        logger.warning("photos not found, which belong in %s as <id>.jpg: %d", folder, absent)
