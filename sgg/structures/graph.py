"""`SceneGraph`, its list of columns, and its form as a graph file's record."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

import msgspec
import numpy as np
from numpy.typing import NDArray

from sgg.structures.errors import DataError
from sgg.structures.network import to_network

if TYPE_CHECKING:
    import networkx

Axis = Literal["image", "objects", "relations"]
Names = NDArray[np.object_]
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
NameLists = tuple[tuple[str, ...], ...]
Rows = NDArray[np.integer] | NDArray[np.bool_] | list[int] | slice
Triplet = tuple[str, str, str]  # subject label, predicate, object label

# The types of values in files, as msgspec validates them.
MAX_SIDE = 10**6  # pixels
Id = str | int
Box = tuple[float, float, float, float]
Side = Annotated[int, msgspec.Meta(ge=0, le=MAX_SIDE)]  # 0 stands for unknown
Score = Annotated[float, msgspec.Meta(ge=0, le=1.0001)]  # with room for rounding


class Crowd(TypedDict):
    """A region that holds many objects of one class, which were not annotated one by one."""

    label: str
    box: Box


def names(items: Iterable[str]) -> Names:
    """Return an array of Python strings."""
    return np.fromiter(items, dtype=object)


@dataclass(frozen=True)
class ColumnType:
    """What a column holds, in a graph file and in a `SceneGraph`."""

    in_file: Any  # the type of one row's value
    convert: Callable[[Any], Any]  # from lists, or whatever a caller gives, to the graph's form
    missing: Any = None  # the value of a row that lacks the key, when another row has it


@dataclass(frozen=True)
class Column:
    """The declaration of a field of `SceneGraph`.

    A graph file may have used a `lenient` column's key for something else before the column
    existed. A value of another type is then kept as an unknown key, and is no error.
    """

    axis: Axis
    key: str  # in a graph file's record
    type: ColumnType
    lenient: bool = False


def _array_of(dtype: type, *row_shape: int) -> Callable[[Any], NDArray[Any]]:
    kind = np.dtype(dtype).kind

    def convert(values: Any) -> NDArray[Any]:
        array = np.asarray(values, object if kind == "O" else None)
        if array.shape == (0,):
            array = array.reshape(0, *row_shape)
        if not array.ndim or array.shape[1:] != row_shape:
            raise ValueError(f"its shape is {array.shape}, and a row's must be {row_shape}")
        if array is values and array.dtype.kind == kind:
            return array
        if kind == "O":
            return names(map(_text, array))
        if kind == "i" and (array % 1).any():
            raise ValueError("it holds fractions")
        return array.astype(dtype)

    return convert


def _tuple_of(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert_all(values: Any) -> tuple[Any, ...]:
        if isinstance(values, str):
            raise TypeError(f"{values!r} is not a list")
        return tuple(map(convert, values))

    return convert_all


def _id(value: Any) -> Id:
    return str(value) if isinstance(value, str) else operator.index(value)


def _text(value: Any) -> str:
    return str(_id(value))


def _crowds(regions: Any) -> list[Crowd]:
    if not has_type(regions, list[Crowd]):
        raise ValueError("it must be a list of dicts, each with a label and a box")
    return list(regions)


TEXT = ColumnType(Id, _text)
ID = ColumnType(Id, _id)
PATH = ColumnType(str, lambda path: path if isinstance(path, Path) else Path(path))
SIDE = ColumnType(Side, int)
INTEGER = ColumnType(int, operator.index)
NUMBER = ColumnType(int | float, lambda number: number if type(number) is int else float(number))
CROWDS = ColumnType(list[Crowd], _crowds)
BOXES = ColumnType(Box, _array_of(np.float32, 4))
PAIRS = ColumnType(int, _array_of(np.int64, 2))
NAMES = ColumnType(Id, _array_of(object))
SCORES = ColumnType(Score, _array_of(np.float32), missing=1)
RANKS = ColumnType(Annotated[int, msgspec.Meta(ge=0, le=2**31)], _array_of(np.int64), missing=-1)
TEXTS = ColumnType(Id, _tuple_of(lambda text: None if text is None else str(text)))
NAME_LISTS = ColumnType(list[str], _tuple_of(_tuple_of(str)))
SCORE_LISTS = ColumnType(list[Score], _tuple_of(_tuple_of(float)))


@dataclass(frozen=True)
class Extras:
    """A file's unknown keys, by the row that they belong to. Read-only."""

    graph: Mapping[str, Any] = field(default_factory=dict)
    objects: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    relations: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    # The file's order of `graph`'s keys and those that became columns. Stored digests cover it.
    key_order: tuple[str, ...] = ()

    def by_row(self, axis: Axis) -> Mapping[int, Mapping[str, Any]]:
        """Return the keys of one axis. The image is its axis's one row."""
        return {0: self.graph} if axis == "image" else getattr(self, axis)


@dataclass(frozen=True, eq=False, kw_only=True)
class SceneGraph:
    """The scene graph of one image: N objects and E relations, as ground truth or a prediction.

    A graph is immutable; use `dataclasses.replace` to change a field. All arguments are keywords,
    and lists are converted to arrays and tuples. Scores that are None count as 1. A notebook
    displays a graph as a picture.

    Args:
        id: the image's id, on which ground truth and predictions are joined.
        image: the absolute path of the image file.
        width: the image's width in pixels, after any EXIF rotation.
        height: the image's height in pixels, after any EXIF rotation.
        video: the id of the video, if the image is a frame of one.
        frame: the frame's number, from 0.
        time: the frame's time in seconds.
        crowds: COCO's crowd regions, each a dict of `label` and `box`. They are not objects.
        object_ids: (N,) your own ids, such as track ids; None for an object without one.
        labels: (N,) the objects' class names.
        boxes: (N, 4) x1, y1, x2, y2 in pixels of the full-size image, after any EXIF rotation.
        object_scores: (N,) the objects' confidences, from 0 to 1.
        attributes: (N,) each object's attribute names.
        attribute_scores: (N,) each object's scores, one for each of its attributes.
        pairs: (E, 2) each relation's subject and object, as indices into `boxes`.
        predicates: (E,) the relations' predicate names.
        relation_scores: (E,) the predicates' confidences, from 0 to 1.
        ranks: (E,) a model's own ranking of the relations, from 0; -1 for no rank.
        extras: the keys of the source file that `sgg` does not know. Writing keeps them.

    Raises:
        ValueError: a column has the wrong type, shape or length, or a pair is out of range.
    """

    # The list of columns, in the order of a record's keys. Conversion, validation, subsets, the
    # graph file and `GraphTable` all follow from it.
    id: Annotated[str, Column("image", "id", TEXT)]
    image: Annotated[Path | None, Column("image", "image", PATH)] = None
    width: Annotated[int | None, Column("image", "width", SIDE)] = None
    height: Annotated[int | None, Column("image", "height", SIDE)] = None
    video: Annotated[Id | None, Column("image", "video", ID, lenient=True)] = None
    frame: Annotated[int | None, Column("image", "frame", INTEGER, lenient=True)] = None
    time: Annotated[float | None, Column("image", "time", NUMBER, lenient=True)] = None
    crowds: Annotated[list[Crowd] | None, Column("image", "crowds", CROWDS, lenient=True)] = None
    object_ids: Annotated[tuple[str | None, ...] | None, Column("objects", "id", TEXTS)] = None
    labels: Annotated[Names, Column("objects", "label", NAMES)]
    boxes: Annotated[Floats, Column("objects", "box", BOXES)]
    object_scores: Annotated[Floats | None, Column("objects", "score", SCORES)] = None
    attributes: Annotated[NameLists | None, Column("objects", "attributes", NAME_LISTS)] = None
    attribute_scores: Annotated[
        tuple[tuple[float, ...], ...] | None, Column("objects", "attribute_scores", SCORE_LISTS)
    ] = None
    pairs: Annotated[Integers, Column("relations", "subject", PAIRS)]  # and the key "object"
    predicates: Annotated[Names, Column("relations", "predicate", NAMES)]
    relation_scores: Annotated[Floats | None, Column("relations", "score", SCORES)] = None
    ranks: Annotated[Integers | None, Column("relations", "rank", RANKS)] = None

    extras: Extras | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        for name, column in COLUMNS.items():
            if values[name] is not None or name in REQUIRED:
                try:
                    values[name] = column.type.convert(values[name])
                except (TypeError, ValueError) as error:
                    raise ValueError(f"image {self.id}: {name} is malformed: {error}") from None
        for axis, main in _MAIN_COLUMNS.items():
            rows = len(values[main])
            for name, value in self.columns(axis).items():
                if len(value) != rows:
                    raise ValueError(f"image {self.id}: {rows} {main} but {len(value)} {name}")
        scores = self.attribute_scores
        if scores is not None and [*map(len, scores)] != [*map(len, self.attributes or ())]:
            raise ValueError(f"image {self.id}: attribute_scores needs one for each attribute")
        if len(self.pairs) and not 0 <= self.pairs.min() <= self.pairs.max() < len(self.boxes):
            raise ValueError(f"image {self.id}: pairs point outside its {len(self.boxes)} objects")

    @classmethod
    def empty(cls, image_id: str, image: Path | None = None) -> "SceneGraph":
        """Return a graph with no objects and no relations."""
        columns: dict[str, Any] = dict.fromkeys(REQUIRED, ())
        columns.update(id=image_id, image=image)
        return cls(**columns)

    def columns(self, axis: Axis) -> dict[str, Any]:
        """Return the fields of the "image", "objects" or "relations" that are not None, by name."""
        values = vars(self)
        return {name: values[name] for name in COLUMNS_OF[axis] if values[name] is not None}

    def select_objects(self, rows: Rows) -> "SceneGraph":
        """Return a graph with a subset of the objects, and the relations among them.

        Args:
            rows: the objects' indices in the order wanted, a boolean mask, or a slice.

        Returns:
            A new graph, whose `pairs` are renumbered.

        Raises:
            IndexError: an index is out of range, or the mask has the wrong length.
        """
        new_rows = np.full(len(self.boxes), -1)
        kept = np.arange(len(self.boxes))[rows]
        new_rows[kept] = np.arange(len(kept))
        graph = self.select_relations(new_rows[self.pairs].min(1) >= 0)
        return replace(graph, pairs=new_rows[graph.pairs], **graph._selected("objects", kept))

    def select_relations(self, rows: Rows) -> "SceneGraph":
        """Return a graph with all of the objects, and a subset of the relations.

        Args:
            rows: the relations' indices in the order wanted, a boolean mask, or a slice.
        """
        return replace(self, **self._selected("relations", np.arange(len(self.pairs))[rows]))

    def _selected(self, axis: Axis, rows: Integers) -> dict[str, Any]:
        selected = {
            name: [value[row] for row in rows] if isinstance(value, tuple) else value[rows]
            for name, value in self.columns(axis).items()
        }
        if self.extras:
            keys = self.extras.by_row(axis)
            moved: Any = {new: keys[old] for new, old in enumerate(rows.tolist()) if old in keys}
            selected["extras"] = replace(self.extras, **{axis: moved})
        return selected

    def without_predicates(self, predicates: Collection[str]) -> "SceneGraph":
        """Return the graph without these predicates, and with no unknown key on any relation.

        Stored runs hold the digest of training sets that were filtered in exactly this way.
        """
        graph = replace(self, extras=self.extras and replace(self.extras, relations={}))
        return graph.select_relations([name not in predicates for name in self.predicates])

    def triplet_scores(self) -> Floats:
        """Return each triplet's score, (E,): relation score × subject score × object score."""
        scores = self.relation_scores
        if scores is None:
            scores = np.ones(len(self.pairs), np.float32)
        if self.object_scores is None:
            return scores
        return scores * self.object_scores[self.pairs[:, 0]] * self.object_scores[self.pairs[:, 1]]

    def best_first(self, top: int | None = None) -> Integers:
        """Return the indices of the relations, best first.

        Relations that have a rank come first, by rank. The others follow by triplet score.

        Args:
            top: how many to return; None for all.

        Raises:
            ValueError: `top` is negative.
        """
        if top is not None and top < 0:
            raise ValueError(f"top is {top}, but must be 0 or more")
        order = np.argsort(-self.triplet_scores(), kind="stable")
        if self.ranks is not None:
            ranks = self.ranks[order]
            order = order[np.lexsort((ranks, ranks < 0))]
        return order[:top]

    def tracks(self) -> tuple[str | None, ...]:
        """Return each object's track id: its entry of `object_ids` in a video frame, else None."""
        is_frame = self.video is not None or self.frame is not None
        return self.object_ids if is_frame and self.object_ids else (None,) * len(self.boxes)

    def object_names(self) -> list[str]:
        """Return "man#1", "horse#2", ...: each label with its track, or its position from 1."""
        tracks = self.tracks()
        # Beside track ids, a bare position would look like one.
        mark = "?" if any(track is not None for track in tracks) else ""
        return [
            f"{label}#{f'{mark}{position}' if track is None else track}"
            for position, (label, track) in enumerate(zip(self.labels, tracks, strict=True), 1)
        ]

    def triplets(self, top: int | None = None) -> list[Triplet]:
        """Return the relations as (subject label, predicate, object label), best first.

        Args:
            top: how many to return; None for all.
        """
        return self._named_triplets(self.labels.tolist(), top)

    def to_text(self, top: int | None = None) -> str:
        """Return the relations as lines such as "man#1 riding horse#2", best first.

        Args:
            top: how many to return; None for all.
        """
        triplets = self._named_triplets(self.object_names(), top)
        return "\n".join(" ".join(" ".join(triplet).split()) for triplet in triplets)

    def to_dict(self) -> dict[str, Any]:
        """Return the graph as a JSON-serialisable dict: one line of a graph file.

        Raises:
            DataError: a box or a score is not finite.
        """
        (record,) = file_keys(self, "image")
        if self.image:
            record["image"] = self.image.as_posix()
        return record | {axis: file_keys(self, axis) for axis in _MAIN_COLUMNS}

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """Return a networkx graph with a node for each object and an edge for each relation.

        Nodes and edge keys are the indices of the objects and relations. Their attributes are the
        keys of `to_dict`, and a node also has a `name`, such as "man#1".

        networkx cannot write lists to GraphML or GEXF. So a box is stored as `x1`, `y1`, `x2` and
        `y2`, and any other list or dict as JSON text under `KEY_json`. `node["box"]` and
        `node[KEY]` still return the list.
        """
        return to_network(self.to_dict(), self.object_names())

    def __repr__(self) -> str:
        best = "; ".join(self.to_text(3).splitlines()) + ("; ..." if len(self.pairs) > 3 else "")
        counts = f"objects={len(self.boxes)} relations={len(self.pairs)}"
        return f"<SceneGraph {self.id!r} {counts}{': ' if best else ''}{best}>"

    def _repr_svg_(self) -> str:
        """Return the drawing that a notebook shows."""
        from sgg.visualize.drawing import draw_svg

        return draw_svg(self)

    def _named_triplets(self, objects: list[str], top: int | None) -> list[Triplet]:
        return [
            (objects[self.pairs[row, 0]], self.predicates[row], objects[self.pairs[row, 1]])
            for row in self.best_first(top)
        ]


# The column whose length is each axis's number of rows.
_MAIN_COLUMNS: dict[Axis, str] = {"objects": "boxes", "relations": "pairs"}
COLUMNS: dict[str, Column] = {
    name: hint.__metadata__[0]
    for name, hint in SceneGraph.__annotations__.items()
    if name != "extras"
}
COLUMNS_OF: dict[Axis, dict[str, Column]] = {
    axis: {name: column for name, column in COLUMNS.items() if column.axis == axis}
    for axis in ("image", *_MAIN_COLUMNS)
}
REQUIRED = frozenset(each.name for each in fields(SceneGraph) if each.default is MISSING)


def file_keys(
    graph: SceneGraph, axis: Axis, only: Collection[str] = COLUMNS
) -> list[dict[str, Any]]:
    """Return each row's keys in a graph file: those of the columns `only`, then unknown ones."""
    columns = {
        COLUMNS[name].key: [value] if axis == "image" else _plain(graph, name)
        for name, value in graph.columns(axis).items()
        if name in only
    }
    if "subject" in columns:
        del columns["subject"]
        subjects, objects = graph.pairs.T.tolist()
        columns = {"subject": subjects, "predicate": [], "object": objects} | columns
    rows = [
        {key: value for key, value in zip(columns, row, strict=True) if value is not None}
        for row in zip(*columns.values(), strict=True)
    ] or [{} for _ in range(_row_count(graph, axis))]
    for row, unknown in graph.extras.by_row(axis).items() if graph.extras else ():
        rows[row] = {**rows[row], **unknown, **rows[row]}
    return rows


def keys_to_columns(graph: SceneGraph, columns: Iterable[str]) -> SceneGraph:
    """Return the graph with these columns filled from its unknown keys, where the type fits."""
    if graph.extras is None:
        return graph
    unknown = {axis: graph.extras.by_row(axis) for axis in COLUMNS_OF}
    found: dict[str, Any] = {}
    for name in columns:
        axis, key, column_type = COLUMNS[name].axis, COLUMNS[name].key, COLUMNS[name].type
        given = {row: keys[key] for row, keys in unknown[axis].items() if key in keys}
        if given and all(has_type(value, column_type.in_file) for value in given.values()):
            values = [given.get(row, column_type.missing) for row in range(_row_count(graph, axis))]
            found[name] = values[0] if axis == "image" else values
            unknown[axis] = {
                row: {other: value for other, value in keys.items() if other != key}
                for row, keys in unknown[axis].items()
            }
    order = tuple(graph.extras.graph)
    extras = Extras(unknown["image"][0], unknown["objects"], unknown["relations"], order)
    return replace(graph, extras=extras, **found) if found else graph


def shortest_floats(values: Floats, image_id: str) -> Any:
    """Return nested lists of the floats with the fewest digits that read back as `values`."""
    values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise DataError(f"image {image_id}: a box or score is not finite, so it is not written.")
    short = values.astype(str).astype(np.float64)
    # Read by way of float64, a very few short forms round to the neighbouring float32.
    return np.where(short.astype(np.float32) == values, short, values).tolist()


def _plain(graph: SceneGraph, name: str) -> list[Any]:
    """Return a column in plain Python types. An integer that stands for no value is None."""
    values, missing = getattr(graph, name), COLUMNS[name].type.missing
    if isinstance(values, tuple):
        return [list(value) if isinstance(value, tuple) else value for value in values]
    if values.dtype.kind == "f":
        return shortest_floats(values, graph.id)
    listed = values.tolist()
    return listed if missing is None else [n if n > missing else None for n in listed]


def _row_count(graph: SceneGraph, axis: Axis) -> int:
    return 1 if axis == "image" else len(getattr(graph, _MAIN_COLUMNS[axis]))


def has_type(value: Any, in_file: Any) -> bool:
    """Return whether a value from a file is of this type, as msgspec validates it."""
    try:
        msgspec.convert(value, in_file)
    except msgspec.ValidationError:
        return False
    return True
