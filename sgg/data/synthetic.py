"""Drawn scenes: a small data set that needs no download.

A scene is five or six couples of shapes, well apart from one another. In each, a small shape is
related to a large one. Some predicates show in the boxes; others share their boxes and differ
only in the pixels. None tells left from right, so flipping is safe.

In vague scenes, as in Visual Genome, a precise predicate is often written down as a common one.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.random import Generator

from sgg.data.shapes import COLOURS, OUTLINES, Shape, paint
from sgg.formats.vg150 import write_vg150
from sgg.io.atomic import atomic_path
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

SIZE = (192, 160)
_APART = 14  # the least gap between couples
_NEAR = 7  # the gap within a couple that does not touch

# Each predicate's share of the relations, and the shape that is most often its subject.
_PREDICATES = {
    "on": (0.30, "circle"),
    "near": (0.21, "square"),
    "inside": (0.14, "circle"),
    "next to": (0.10, "triangle"),
    "in front of": (0.08, "diamond"),
    "under": (0.06, "cross"),
    "tied to": (0.05, "square"),  # the boxes of "near", with a rope between them
    "behind": (0.035, "diamond"),  # the boxes of "in front of", painted the other way round
    "glued to": (0.025, "triangle"),  # the boxes of "next to", with a blob where they meet
}
# What a vague scene says in place of a precise predicate, and how often.
_STAND_INS = {"tied to": "near", "glued to": "next to", "behind": "near", "inside": "on"}
_VAGUE_SHARE = 0.6
VOCABULARY = Vocabulary(tuple(sorted(OUTLINES)), tuple(sorted(_PREDICATES)))


@dataclass(frozen=True)
class _Couple:
    small: Shape
    predicate: str
    large: Shape

    def moved(self, x: int, y: int) -> "_Couple":
        return replace(self, small=self.small.moved(x, y), large=self.large.moved(x, y))

    @property
    def box(self) -> np.ndarray:
        boxes = np.array([self.small.box, self.large.box])
        return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def write_scenes(
    folder: Path, *, train: int, test: int, seed: int = 0, vague: bool = False
) -> None:
    """Write a data set in Visual Genome's layout. Validation images come out of `train`."""
    splits: dict[str, list[SceneGraph]] = {"train": [], "test": []}
    for number in range(1, train + test + 1):
        # From 10,001, clear of the four ids that Visual Genome's readers drop as corrupted.
        path = (folder / "VG_100K" / f"{10_000 + number}.jpg").absolute()
        graph = draw_scene(path, np.random.default_rng([seed, number]), vague=vague)
        splits["train" if number <= train else "test"].append(graph)
    write_vg150(folder, splits, VOCABULARY)


def draw_scene(path: Path, random: Generator, *, vague: bool = False) -> SceneGraph:
    """Save a scene's picture as `path`, and return its graph."""
    couples = _arrange([_couple(random) for _ in range(random.integers(5, 7))], random)
    picture = paint(
        SIZE,
        shapes=[shape for couple in couples for shape in _back_to_front(couple)],
        ropes=[(c.small, c.large) for c in couples if c.predicate == "tied to"],
        blobs=[(c.small, c.large) for c in couples if c.predicate == "glued to"],
        random=random,
    )
    with atomic_path(path) as partial:
        picture.save(partial, "JPEG", quality=95, subsampling=0)

    # Shuffled, so that an object's position in the list gives nothing away.
    shapes = [shape for couple in couples for shape in (couple.small, couple.large)]
    order = random.permutation(len(shapes))
    predicates = [couple.predicate for couple in couples]
    if vague:
        predicates = [
            _STAND_INS.get(name, name) if random.random() < _VAGUE_SHARE else name
            for name in predicates
        ]
    return SceneGraph(
        id=path.stem,
        image=path,
        width=SIZE[0],
        height=SIZE[1],
        boxes=np.array([shapes[row].box for row in order], np.float32),
        labels=names(shapes[row].kind for row in order),
        pairs=order.argsort().reshape(-1, 2),
        predicates=names(predicates),
    )


def _couple(random: Generator) -> _Couple:
    predicate = str(random.choice([*_PREDICATES], p=[share for share, _ in _PREDICATES.values()]))
    kinds = [str(kind) for kind in random.choice([*OUTLINES], 2)]
    if random.random() < 0.5:
        kinds[0] = _PREDICATES[predicate][1]
    small, large = int(random.integers(14, 18)), int(random.integers(24, 30))
    if predicate in ("inside", "in front of", "behind"):  # these fill their boxes enough to overlap
        kinds[1], large = str(random.choice(["circle", "square"])), large + 4

    centred = (large - small) // 2
    side = random.choice([-1, 1])
    gap = {"near": _NEAR, "tied to": _NEAR, "in front of": -7, "behind": -7}.get(predicate, 0)
    x, y = {
        "on": (centred, -small),
        "under": (centred, large),
        "inside": (centred, centred),
    }.get(predicate, (large + gap if side > 0 else -small - gap, centred))
    x, y = random.integers(-1, 2, 2) + np.array([x, y])
    colours = random.choice(len(COLOURS), 2, replace=False)
    return _Couple(
        Shape(kinds[0], COLOURS[colours[0]], int(x), int(y), small),
        predicate,
        Shape(kinds[1], COLOURS[colours[1]], 0, 0, large),
    )


def _arrange(couples: list[_Couple], random: Generator) -> list[_Couple]:
    while True:
        placed: list[_Couple] = []
        for couple in couples:
            box = couple.box
            shifts = random.integers(2 - box[:2], np.array(SIZE) - 2 - box[2:], (50, 2))
            for other in (each.box for each in placed):
                gaps = np.maximum(box[:2] + shifts - other[2:], other[:2] - box[2:] - shifts)
                shifts = shifts[gaps.max(1) > _APART]
            if not len(shifts):
                break
            placed.append(couple.moved(*shifts[0].tolist()))
        else:
            return placed


def _back_to_front(couple: _Couple) -> tuple[Shape, Shape]:
    behind = couple.predicate == "behind"
    return (couple.small, couple.large) if behind else (couple.large, couple.small)
