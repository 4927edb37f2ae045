"""Lines of graph files, written by hand or drawn by hypothesis."""

import json
from pathlib import Path

import msgspec
from hypothesis import strategies as st

from sgg.formats.base import Source
from sgg.formats.records import ImageRecord, to_graph
from sgg.structures.vocabulary import Vocabulary

REFERENCE = Path(__file__).parents[1] / "reference" / "metrics"
VOCABULARY = Vocabulary(("man", "horse", "hat"), ("on", "near", "has", "riding"))
MAN, HORSE, HAT = [10, 20, 109, 219], [200, 100, 399, 299], [30, 0, 79, 39]


def line(image_id, objects, relations, **more):
    """An object is (label, box, score), a relation is as `keys`. The last ones are optional."""
    keys = "subject", "predicate", "object", "score", "rank"
    return {
        "id": image_id,
        **more,
        "objects": [dict(zip(("label", "box", "score"), row, strict=False)) for row in objects],
        "relations": [dict(zip(keys, row, strict=False)) for row in relations],
    }


def rider(image_id, *relations, **more):
    return line(image_id, [("man", MAN), ("horse", HORSE), ("hat", HAT)], relations, **more)


def graph(record):
    return record and to_graph(msgspec.convert(record, ImageRecord), Source(Path()), photo=None)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def read_lines(path):
    return [json.loads(text) for text in path.read_text(encoding="utf-8").splitlines()]


# Few, small and near one another, so that duplicates, ties and IoUs of exactly 0.5 are common.
_BOXES = [[x, 0, x + width, height] for x in (0, 1, 4) for width in (3, 7, 8) for height in (3, 4)]
_SCORES = [0, 2**-17, 0.25, 0.5, 0.75, 1]  # whose products are exact in any precision


@st.composite
def couples(draw, protocol):
    """Images as (truth, prediction or None)."""
    random = draw(st.randoms(use_true_random=True))

    def things(count):
        return [
            (random.choice(["man", "man", "horse"]), random.choice(_BOXES)) for _ in range(count)
        ]

    def triplets(objects, count):
        ends = (random.sample(range(objects), 2) for _ in range(count if objects > 1 else 0))
        return [(s, random.choice(VOCABULARY.predicates[:3]), o) for s, o in ends]

    def couple(image_id):
        objects = things(random.choice([0, 1, 2, 3, 4, 4]))
        truth = line(image_id, objects, triplets(len(objects), random.randint(0, 6)))
        if random.random() < 0.1:
            return truth, None
        if protocol == "sgcls":
            objects = [(random.choice([label, label, "hat"]), box) for label, box in objects]
        elif protocol == "sgdet":
            objects = random.sample(objects, len(objects)) + things(random.choice([0, 1, 2, 7]))
        count = random.choice([0, 3, 12, 30, 3 * len(objects) ** 2])
        relations = [(*t, random.choice(_SCORES)) for t in triplets(len(objects), count)]
        if random.random() < 0.2:
            chosen = {row[0:3:2]: position for position, row in enumerate(relations[::2])}
            for position in chosen.values():
                relations[2 * position] += (3 * position,)
        scored = [(*thing, random.choice(_SCORES[2:])) for thing in objects]
        return truth, line(image_id, scored, relations)

    ids = random.sample(range(1, 30), draw(st.integers(1, 5)))
    return [couple(str(image_id)) for image_id in ids]
