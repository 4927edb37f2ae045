"""Reading captions: a plain file of ids and texts, or the original's file of caption graphs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from sgg.formats.base import ReadOptions, Source
from sgg.formats.image_files import composed, has_photo_suffix
from sgg.formats.spreadsheet import find_header, rows_below
from sgg.formats.vocabulary_file import vg150
from sgg.io.text import decode_json, read_text
from sgg.structures.errors import DataError
from sgg.structures.graph import SceneGraph
from sgg.tasks.retrieval.model import LabelGraph

ORIGINAL_FILE = "vg_capgraphs_anno.json"
Caption = str | LabelGraph  # as written, or parsed already

_ID_HEADINGS, _TEXT_HEADINGS = ("imageid", "id", "image"), ("text", "caption")
# An id may hold spaces and commas only before a tab.
_LINE = re.compile(r"([^\t]*)\t(.*)|([^\s,;|]*)\s*[,;|]?(.*)")


@dataclass(frozen=True)
class Captions:
    """The captions of each image, by its id."""

    path: Path
    by_id: Mapping[str, list[Caption]]
    renamed: Mapping[str, str] = field(default_factory=dict)  # the image graphs' predicates

    def of(self, graph: SceneGraph) -> list[Caption]:
        """Return the captions under the graph's id, that id without .jpg, or its photo's name."""
        bare = graph.id.rpartition(".")[0] if has_photo_suffix(graph.id) else graph.id
        keys = map(composed, (graph.id, bare, graph.image.name if graph.image else ""))
        return next(filter(None, map(self.by_id.get, keys)), [])


def read_captions(path: Path, encoding: str) -> Captions:
    """Return the captions of a file, whose kind is told from its content.

    Raises:
        DataError: the file is missing, has no caption, or has a malformed record.
    """
    source = Source(path, ReadOptions(encoding=encoding))
    if path.is_dir() or source.is_binary:
        raise DataError(f"{path}: is not a text file. Give one with an id and a caption a line.")
    if "vg_coco_id_to_capgraphs" in source.outline.keys:
        return _caption_graphs(source)
    by_id: dict[str, list[Caption]] = {}
    is_json = source.head.startswith(("{", "["))
    for place, image_id, text in _json_rows(source) if is_json else _text_rows(source):
        if not (image_id.strip() and text.strip()):
            lacking = "text" if image_id.strip() else "id"
            raise DataError(f"{path}: {place}: has no {lacking}. Give an image's id and a caption.")
        by_id.setdefault(composed(image_id.strip()), []).append(text.strip())
    if source.faults:
        raise DataError(str(source.faults[0]))
    if not by_id:
        raise DataError(f"{path}: has no captions. Give an image's id and a caption on each line.")
    return Captions(path, by_id)


def _text_rows(source: Source) -> Iterator[tuple[str, str, str]]:
    headings = {"id": _ID_HEADINGS, "text": _TEXT_HEADINGS}
    header = find_header(source, lambda keys: all(keys & {*each} for each in headings.values()))
    if header and all({*header.keys} & {*each} for each in headings.values()):
        columns = {
            name: next(header.keys.index(key) for key in keys if key in header.keys)
            for name, keys in headings.items()
        }
        for place, cells in rows_below(header, columns, source):
            yield place, cells["id"], cells["text"]
        return
    for number, line in enumerate(read_text(source.path, source.options.encoding).split("\n"), 1):
        if line.strip() and (found := _LINE.match(line.strip(" "))):
            image_id, text = (group for group in found.groups() if group is not None)
            yield f"line {number}", image_id, text


class _Record(msgspec.Struct):
    id: str | int | None = None
    image_id: str | int | None = None  # wins, as COCO's `id` is the caption's own
    text: str = ""
    caption: str = ""


class _CocoCaptions(msgspec.Struct):
    annotations: list[msgspec.Raw]


def _json_rows(source: Source) -> Iterator[tuple[str, str, str]]:
    is_coco = "annotations" in source.outline.keys
    records = source.json(_CocoCaptions).annotations if is_coco else source.records()
    for number, raw in enumerate(records, start=1):
        try:
            record = decode_json(raw, _Record)
        except (msgspec.DecodeError, RecursionError) as error:
            raise DataError(f"{source.path}: record {number}: {error}. Correct it.") from error
        image_id = record.id if record.image_id is None else record.image_id
        text = record.text or record.caption
        yield f"record {number}", "" if image_id is None else str(image_id), text


class _CaptionGraph(msgspec.Struct):
    entities: list[str]
    relations: list[tuple[int, int, str]]


class _CaptionGraphFile(msgspec.Struct):
    vg_image_ids: list[int | str]
    vg_coco_ids: list[int | str | None]
    vg_valids: list[int | bool]
    vg_coco_id_to_capgraphs: dict[str, list[_CaptionGraph]]
    idx_to_meta_predicate: dict[int, str] = {}


def _caption_graphs(source: Source) -> Captions:
    content: _CaptionGraphFile = source.json(_CaptionGraphFile)
    columns = content.vg_image_ids, content.vg_coco_ids, content.vg_valids
    if not len(content.vg_image_ids) == len(content.vg_coco_ids) == len(content.vg_valids):
        raise DataError(
            f"{source.path}: vg_image_ids, vg_coco_ids and vg_valids differ in length. "
            "Give each one entry an image."
        )
    by_id: dict[str, list[Caption]] = {}
    for image_id, coco_id, is_valid in zip(*columns, strict=True):
        for graph in content.vg_coco_id_to_capgraphs.get(str(coco_id), ()) if is_valid else ():
            count = len(graph.entities)
            if any(not 0 <= end < count for relation in graph.relations for end in relation[:2]):
                raise DataError(
                    f"{source.path}: COCO image {coco_id}: a relation points outside its caption's "
                    f"{count} entities. Use 0-based positions among them."
                )
            by_id.setdefault(str(image_id), []).append(LabelGraph(graph.entities, graph.relations))
    numbers, meta = vg150().predicate_ids, content.idx_to_meta_predicate
    return Captions(source.path, by_id, {name: meta.get(n, name) for name, n in numbers.items()})
