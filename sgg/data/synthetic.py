"""Synthetic scenes of coloured shapes: a small data set that needs no download.

A scene is five or six pairs of shapes, well apart from one another. In each, a small shape is
related to a large one. Some predicates show in the boxes; others share their boxes and differ
only in the pixels. None tells left from right, so flipping is safe.

In vague scenes, as in Visual Genome, a precise predicate is often annotated as a common one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from sgg.formats.builtin.vg150 import Vg150
from sgg.io.atomic import atomic_path
from sgg.structures.graph import SceneGraph, names
from sgg.structures.vocabulary import Vocabulary

COLOURS = ("#e6402e", "#f59b1e", "#e8d52a", "#3fae49", "#22b8cf", "#3b6fe0", "#a24fd6", "#f06fb0")
_INK = "#1c1c1c"
_SUPERSAMPLING = 3

_THIRDS = [(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (2, 2), (2, 3), (1, 3), (1, 2), (0, 2), (0, 1)]
_TURNS = [step * math.tau / 32 for step in range(32)]
# Corners within the unit square.
OUTLINES: dict[str, list[tuple[float, float]]] = {
    "circle": [((1 + math.cos(turn)) / 2, (1 + math.sin(turn)) / 2) for turn in _TURNS],
    "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
    "diamond": [(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)],
    "cross": [(x / 3, y / 3) for x, y in [*_THIRDS, (1, 1)]],
}


@dataclass(frozen=True)
class Shape:
    """A coloured shape in a square box."""

    kind: str
    colour: str
    x: int
    y: int
    side: int

    def moved(self, x: int, y: int) -> "Shape":
        return replace(self, x=self.x + x, y=self.y + y)

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.side - 1, self.y + self.side - 1

    def point(self, across: float, down: float) -> tuple[float, float]:
        """Return a point of the unit square, on the enlarged canvas."""
        x, y = self.x + across * self.side, self.y + down * self.side
        return x * _SUPERSAMPLING, y * _SUPERSAMPLING


SIZE = (192, 160)
_APART = 14  # the minimum gap between pairs
_NEAR = 7  # the gap within a pair that does not touch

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
_VAGUE_NAMES = {"tied to": "near", "glued to": "next to", "behind": "near", "inside": "on"}
_VAGUE_SHARE = 0.6
VOCABULARY = Vocabulary(tuple(sorted(OUTLINES)), tuple(sorted(_PREDICATES)))


class _Pair(NamedTuple):
    small: Shape
    predicate: str
    large: Shape

    def moved(self, x: int, y: int) -> "_Pair":
        return self._replace(small=self.small.moved(x, y), large=self.large.moved(x, y))

    @property
    def box(self) -> np.ndarray:
        boxes = np.array([self.small.box, self.large.box])
        return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def write_scenes(
    folder: Path, *, train: int, test: int, seed: int = 0, vague: bool = False
) -> None:
    """Write a synthetic data set in Visual Genome's layout.

    Args:
        folder: where the annotations and the photos go.
        train: the number of training images, from which validation images are taken too.
        test: the number of test images.
        seed: seeds every scene.
        vague: whether precise predicates are often annotated as common ones.

    Raises:
        OutputError: a file cannot be written.
    """
    splits: dict[str, list[SceneGraph]] = {"train": [], "test": []}
    for number in range(1, train + test + 1):
        # From 10,001, clear of the four ids that Visual Genome's readers drop as corrupted.
        path = (folder / "VG_100K" / f"{10_000 + number}.jpg").absolute()
        graph = draw_scene(path, np.random.default_rng([seed, number]), vague=vague)
        splits["train" if number <= train else "test"].append(graph)
    Vg150().write(folder, splits, VOCABULARY)


def draw_scene(path: Path, random: Generator, *, vague: bool = False) -> SceneGraph:
    """Save a scene's picture as `path`, and return its graph."""
    pairs = _arrange([_pair(random) for _ in range(random.integers(5, 7))], random)
    picture = _paint(pairs, random)
    with atomic_path(path) as partial:
        picture.save(partial, "JPEG", quality=95, subsampling=0)

    # Shuffled, so that an object's position in the list gives nothing away.
    shapes = [shape for pair in pairs for shape in (pair.small, pair.large)]
    order = random.permutation(len(shapes))
    predicates = [pair.predicate for pair in pairs]
    if vague:
        predicates = [
            _VAGUE_NAMES.get(name, name) if random.random() < _VAGUE_SHARE else name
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


def _pair(random: Generator) -> _Pair:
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
    return _Pair(
        Shape(kinds[0], COLOURS[colours[0]], int(x), int(y), small),
        predicate,
        Shape(kinds[1], COLOURS[colours[1]], 0, 0, large),
    )


def _arrange(pairs: list[_Pair], random: Generator) -> list[_Pair]:
    while True:
        placed: list[_Pair] = []
        for pair in pairs:
            box = pair.box
            shifts = random.integers(2 - box[:2], np.array(SIZE) - 2 - box[2:], (50, 2))
            for other in (each.box for each in placed):
                gaps = np.maximum(box[:2] + shifts - other[2:], other[:2] - box[2:] - shifts)
                shifts = shifts[gaps.max(1) > _APART]
            if not len(shifts):
                break
            placed.append(pair.moved(*shifts[0].tolist()))
        else:
            return placed


def _paint(pairs: Sequence[_Pair], random: Generator) -> Image.Image:
    """Return a picture of the shapes, over the ropes and under the blobs that join some."""
    paper = tuple(random.integers(205, 250, 3).tolist())
    canvas = Image.new("RGB", (SIZE[0] * _SUPERSAMPLING, SIZE[1] * _SUPERSAMPLING), paper)
    pen = ImageDraw.Draw(canvas)
    for small, predicate, large in pairs:
        if predicate == "tied to":
            pen.line([small.point(0.5, 0.5), large.point(0.5, 0.5)], _INK, 3 * _SUPERSAMPLING)
        for shape in (small, large) if predicate == "behind" else (large, small):
            corners = [shape.point(*corner) for corner in OUTLINES[shape.kind]]
            pen.polygon(corners, shape.colour)
            pen.line([*corners, corners[0]], _INK, _SUPERSAMPLING)
        if predicate == "glued to":
            pen.circle(small.point(float(small.x < large.x), 0.5), 4 * _SUPERSAMPLING, _INK)
    return canvas.reduce(_SUPERSAMPLING)
