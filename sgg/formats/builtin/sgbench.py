"""SGBench's predictions: boxes and ranked triplets, under the class numbers of a PSG file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from sgg.formats.base import FORMATS, Contents, Format, Source
from sgg.formats.builtin.psg import Psg, class_lists
from sgg.formats.graph_builder import GraphBuilder, declared, decode_entry
from sgg.formats.image_files import PhotoFinder
from sgg.formats.records import ObjectRecord
from sgg.structures.errors import DataError
from sgg.structures.graph import Box, Id, SceneGraph

_VERSION = 1
_Triplet = tuple[int, int, int]  # subject, object, predicate


class _RankedImage(msgspec.Struct):
    id: Id
    categories: list[int]
    triplets: list[_Triplet]  # best first
    ng_triplets: list[_Triplet] | None = None  # likewise, without the graph constraint
    bboxes: list[Box] | None = None


class _SgBenchFile(msgspec.Struct):
    images: list[msgspec.Raw]
    version: int = _VERSION


@FORMATS.register("sgbench")
class SgBench(Format):
    priority = 3  # one image's record begins as a graph file's does
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        # Looking at the start first spares every other file a parse.
        keys = ('"bboxes"', '"triplets"', '"seg_filename"')
        if '"objects"' in source.head or not any(key in source.head for key in keys):
            return False
        top = source.outline.keys
        is_whole = "images" in top and top.isdisjoint(("annotations", "categories"))
        return is_whole or {"id", "categories", "triplets"} <= source.outline.item_keys

    def read(self, source: Source) -> Contents:
        if "images" in source.outline.keys:
            file: _SgBenchFile = source.json(_SgBenchFile)
        else:
            file = _SgBenchFile(source.records())
        if file.version != _VERSION:
            raise DataError(
                f"{source.path}: is version {file.version} of SGBench's format. "
                f"Only version {_VERSION} is read, so write it as that."
            )
        labels, predicates = _classes(source)
        return Contents(_graphs(source, file, labels, predicates), declared(labels, predicates))


def _classes(source: Source) -> tuple[Sequence[str], Sequence[str]]:
    path, vocabulary = source.options.ids_from, source.options.vocabulary
    if path and Psg().recognises(truth := replace(source, path=path)):
        source.watch(path.absolute())
        return class_lists(truth)
    if vocabulary:
        return vocabulary.objects, vocabulary.predicates
    wrong = f", which {path} is not" if path else ""
    raise DataError(
        f"{source.path}: holds SGBench's predictions, whose numbers stand for the classes of a "
        f"PSG file{wrong}. Name that file, as in `sgg data convert {source.path} found.jsonl "
        "--ids-from psg.json`."
    )


def _graphs(
    source: Source, file: _SgBenchFile, labels: Sequence[str], predicates: Sequence[str]
) -> Iterator[SceneGraph]:
    photos = PhotoFinder(source)
    for position, raw in enumerate(file.images):
        image: _RankedImage | None = decode_entry(raw, _RankedImage, source, f"images[{position}]")
        if image is None:
            continue
        builder, boxes = GraphBuilder(source, image.id), image.bboxes or []
        if len(boxes) != len(image.categories):
            counts = f"has {len(boxes)} boxes for {len(image.categories)} categories."
            builder.fault("malformed", "bboxes", f"{counts} Give one for each: masks are not read.")
            continue
        for row, (number, box) in enumerate(zip(image.categories, boxes, strict=True)):
            label = builder.name(labels, number, "category", f"object {row}")
            builder.add(row, ObjectRecord(label, box))
        _add_triplets(builder, image, predicates)
        yield builder.graph(photos.find_by_id(str(image.id)) if source.options.images else None)


def _add_triplets(builder: GraphBuilder, image: _RankedImage, predicates: Sequence[str]) -> None:
    """Add the relations. Ranks keep the order of `triplets`, and scores that of `ng_triplets`."""
    best_of_pair: dict[tuple[int, int], _Triplet] = {}
    for triplet in image.triplets:
        best_of_pair.setdefault(triplet[:2], triplet)
    ranks = {triplet: rank for rank, triplet in enumerate(best_of_pair.values())}
    builder.source.count(
        "triplets that count only without the graph constraint, as their pair has a better one",
        len(set(image.triplets)) - len(ranks),
    )
    ordered = dict.fromkeys([*(image.ng_triplets or ()), *image.triplets])
    for place, triplet in enumerate(ordered):
        subject, target, number = triplet
        predicate = builder.name(predicates, number, "predicate", f"triplet {list(triplet)}")
        builder.relate(subject, predicate, target, 1 - place / len(ordered), ranks.get(triplet))
