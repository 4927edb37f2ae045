"""Train the model `open-vocab` from scratch, on any graph files.

The relation head first learns from the boxes of every image, which needs no photo. Then the
rescorer, the attribute head and the relation head train together on the images that have one.
A stopped run resumes with the same command.
"""

import argparse
import logging
import math
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

import sgg
from sgg.checkpoints.file import Checkpoint, read_checkpoint, write_checkpoint
from sgg.checkpoints.finetune import InitWeights, initialise
from sgg.checkpoints.resolve import FINAL
from sgg.config.build.datasets import Datasets
from sgg.config.build.detector import DETECTOR
from sgg.config.build.model import build_model
from sgg.config.load import (
    Config,
    make_config,
    read_overrides,
    read_shipped_config,
)
from sgg.config.roles import only, select_keys
from sgg.config.schema import OPTIONS, Settings
from sgg.formats.vocabulary_file import write_vocabulary
from sgg.structures.errors import DataError, Stopped
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary
from sgg.tasks import run_training

EVERYDAY_LABELS = 600
ATTRIBUTES, ATTRIBUTE_USES = 200, 10  # the most attributes, and the fewest uses of one
HEAD_EPOCHS, PHOTO_EPOCHS = 16, 6
HEAD_WEIGHT_DECAY = 0.35
# Not looked for by default: a box around several things, or the whole scene, is no node to read.
GROUPS = """people men women children feet leaves shelves knives couple crowd audience family
    clothes outfit skin air picture room kitchen bathroom bedroom city town park zoo airport
    restaurant store shop station""".split()  # noqa: SIM905
NOT_PLURALS = ("glasses", "trunks", "stairs", "steps", "blinds", "clouds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", nargs="+", metavar="GRAPHS", help="training data; the first file with an id wins")
    add("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    add("--images", metavar="DIR", help="the folder of the photos")
    add(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="override a config key in stage 2",
    )
    add(
        "--set-head",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="override a config key in stage 1",
    )
    args = parser.parse_args()
    overrides, overrides_for_head = (
        read_overrides([word for pair in pairs for word in pair])
        for pairs in (args.set, args.set_head)
    )
    recipe = read_shipped_config("open_vocab.yaml")
    recipe |= {
        key.replace(OPTIONS, f"{DETECTOR}.OPTIONS"): value
        for key, value in recipe.items()
        if key.startswith(f"{OPTIONS}.aliases.")
    }
    out = args.out.absolute()
    data, images, photos = write_data(args.data, args.images, make_config(recipe, overrides), out)
    everything = {"DATASETS.TRAIN": (str(out / "data/all.jsonl"),)}

    shared = only(recipe | overrides, select_keys(OPTIONS, "MODEL.DEVICE"))
    head = read_shipped_config("starter.yaml") | shared | everything
    head |= {"DATASETS.HOLD_OUT": 0.0, "DATASETS.VOCABULARY": data["DATASETS.VOCABULARY"]}
    head |= {
        "OUTPUT_DIR": str(out / "head"),
        "SOLVER.WEIGHT_DECAY": HEAD_WEIGHT_DECAY,
    } | overrides_for_head
    run_training(make_config(head, epochs_of(head, images, HEAD_EPOCHS), overrides_for_head))

    settings = recipe | data | {"OUTPUT_DIR": str(out), "CACHE.DIR": str(out / "cache")} | overrides
    settings |= epochs_of(settings, photos, PHOTO_EPOCHS) | overrides
    if not (start := out / "start.pth").exists():
        write_start(start, settings | everything, read_checkpoint(out / "head" / FINAL))
    run_training(make_config(settings, overrides=overrides).updated({"MODEL.WEIGHT": str(start)}))
    print(f"To use it: sgg predict PHOTOS --model {args.out}")


def write_data(
    sources: list[str], images: str | None, config: Config, out: Path
) -> tuple[Settings, int, int]:
    """Write the two training sets and the vocabulary. Return their settings, and their sizes."""
    graphs: dict[str, SceneGraph] = {}
    for source in sources:
        for graph in sgg.read(source, split="train", images=images):
            graphs.setdefault(
                graph.id, graph.without_predicates(config.DATASETS.WITHOUT_PREDICATES)
            )
    with_photos = [graph for graph in graphs.values() if graph.image and graph.image.is_file()]
    if not with_photos:
        raise DataError(
            f"{', '.join(sources)}: no photo was found. Name their folder with --images."
        )
    labels = Counter(label for graph in graphs.values() for label in graph.labels)
    uses = Counter(name for graph in with_photos for row in graph.attributes or () for name in row)
    general = list(config.MODEL.DETECTOR.OPTIONS.aliases)
    vocabulary = Vocabulary(
        tuple(sorted({*labels, *general})),
        Vocabulary.of_graphs(graphs.values()).predicates,
        tuple(sorted(name for name, n in uses.most_common(ATTRIBUTES) if n >= ATTRIBUTE_USES)),
    )
    sgg.write(out / "data/all.jsonl", graphs.values())
    sgg.write(out / "data/photos.jsonl", with_photos)
    write_vocabulary(out / "data/names.json", vocabulary)
    settings: Settings = {
        "DATASETS.TRAIN": (str(out / "data/photos.jsonl"),),
        "DATASETS.VOCABULARY": str(out / "data/names.json"),
        f"{DETECTOR}.OPTIONS.names": tuple(sorted({*everyday(labels), *general})),
    }
    if not vocabulary.attributes:
        settings["MODEL.ATTRIBUTE_ON"] = False
    return settings, len(graphs), len(with_photos)


def everyday(labels: Counter[str]) -> list[str]:
    """Return the commonest labels that name one thing."""

    def is_plural(label: str) -> bool:
        singulars = (label[:-1], label.removesuffix("es"), label.removesuffix("ies") + "y")
        has_singular = any(name != label and name in labels for name in singulars)
        return label.endswith("s") and has_singular and label not in NOT_PLURALS

    ranked = (label for label, _ in labels.most_common())
    return [n for n in ranked if n not in GROUPS and not is_plural(n)][:EVERYDAY_LABELS]


def epochs_of(settings: Settings, images: int, epochs: int) -> Settings:
    return {"SOLVER.MAX_ITER": math.ceil(epochs * images / settings["SOLVER.IMS_PER_BATCH"])}


def write_start(path: Path, settings: Settings, head: Checkpoint) -> None:
    """Save the trained head on a new detector, whose label counts are those of all the images."""
    config = make_config(settings)
    datasets = Datasets(config)
    torch.manual_seed(config.SEED)
    vocabulary = datasets.vocabulary()
    model = build_model(config, vocabulary, predicate_counts=datasets.predicate_counts(vocabulary))
    initialise(model, InitWeights(config), datasets)
    tensors = dict(model.state_dict()) | head.tensors
    whole = replace(head, path=path, tensors=tensors, settings=config.settings, training={})
    write_checkpoint(replace(whole, vocabulary=model.vocabulary, tasks=InitWeights(config).tasks()))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sgg").setLevel(logging.INFO)
    try:
        main()
    except sgg.SggError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except Stopped as stopped:
        sys.exit(stopped.exit_status)
