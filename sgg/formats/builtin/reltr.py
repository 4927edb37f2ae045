"""RelTR's layout: a COCO file for each split, and the relations of them all in rel.json."""

from collections.abc import Iterator

import msgspec

from sgg.formats.base import FORMATS, SPLITS, Contents, Format, Source
from sgg.formats.builtin.coco import Categories, Coco, CocoBoxes, id_key, names_by_id
from sgg.formats.graph_builder import declared
from sgg.formats.joins import joined_splits
from sgg.formats.sanity_checks import IdsAsPositions
from sgg.io.text import Key
from sgg.structures.graph import SceneGraph

_RELATIONS = "rel.json"
_ByImage = dict[Key, list[tuple[int, int, int]]]  # subject, object, predicate


class _Relations(msgspec.Struct):
    rel_categories: Categories
    train: _ByImage | None = None
    val: _ByImage | None = None
    test: _ByImage | None = None


@FORMATS.register("reltr")
class RelTr(Format):
    usual_names = (_RELATIONS,)
    priority = 1  # its files of boxes are plain COCO too
    parsed_whole = True

    def recognises(self, source: Source) -> bool:
        if self.splits(source):
            return True
        boxes_alone = Coco().recognises(source) and "rel_annotations" not in source.outline.keys
        return boxes_alone and source.path.stem in SPLITS and bool(source.beside(_RELATIONS))

    def splits(self, source: Source) -> tuple[str, ...]:
        keys = source.outline.keys
        return tuple(split for split in SPLITS if split in keys and "rel_categories" in keys)

    def read(self, source: Source) -> Contents:
        if held := self.splits(source):
            chosen = [source.options.split] if source.options.split else held
            paths = {split: source.require_beside(f"{split}.json", "boxes") for split in chosen}
        else:
            paths = {source.path.stem: source.path}
        relations = source.json(_Relations, source.path if held else source.beside(_RELATIONS))
        files = {split: CocoBoxes(source, path) for split, path in paths.items()}
        labels = (label for boxes in files.values() for label in boxes.labels.values())
        predicates = names_by_id(relations.rel_categories, source.path)
        graphs = {
            name: _graphs(name, boxes, relations, predicates) for name, boxes in files.items()
        }
        return Contents(joined_splits(graphs, source), declared(labels, predicates.values()))


def _graphs(
    split: str, boxes: CocoBoxes, relations: _Relations, predicates: dict[str, str]
) -> Iterator[SceneGraph]:
    ids, id_check = boxes.add_objects(by_position=True), IdsAsPositions()
    if getattr(relations, split) is None:
        boxes.source.fault("malformed", _RELATIONS, f"has no {split!r}. Add its relations.")
    for key, triplets in (getattr(relations, split) or {}).items():
        builder = boxes.builder(key.text, f"{split} in {_RELATIONS}")
        ends = (end for triplet in triplets for end in triplet[:2])
        if not id_check.is_refuted:
            id_check.add(f"image {key.text}", ids.get(id_key(key.text), []), ends)
        for position, (subject, target, number) in enumerate(triplets):
            if builder:
                place = f"relation {position}"
                predicate = builder.name(predicates, str(number), "predicate", place)
                builder.relate(subject, predicate, target)
    id_check.warn(boxes.source, f"Give positions in {_RELATIONS}, from 0 in each image.")
    yield from boxes.graphs()
