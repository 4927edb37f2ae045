"""`sgg demo`: train and test on synthetic scenes, then show the graph of a real image."""

import argparse
import logging
from contextlib import ExitStack
from pathlib import Path

from tabulate import tabulate

from sgg.cli.options import output_path
from sgg.config.build.heads import protocol_settings
from sgg.config.load import make_config, read_overrides, read_shipped_config
from sgg.config.schema import EFFECT, METHOD, PREDICTOR, Settings
from sgg.data.synthetic import write_scenes
from sgg.engine.task import Report
from sgg.formats.api import read
from sgg.inference.predictor import load
from sgg.io.images import sample_photo_path
from sgg.structures.errors import SggError
from sgg.structures.protocol import Protocol
from sgg.tasks import run_training
from sgg.tasks.scene_graph.test import run_test
from sgg.visualize.drawing import draw
from sgg.visualize.gallery import picture_name
from sgg.visualize.text import LISTED, listing

logger = logging.getLogger(__name__)

CREDIT = "Photo: Grace Hopper, by the U.S. Navy, 1984 (public domain), from matplotlib's samples."
# With its own list of names, the model takes her for a man.
_NAMES = ("person", "hat", "glasses", "shirt", "tie", "flag")
_DETECTOR_STEPS = 500
_PREDCLS = protocol_settings(Protocol.PREDCLS)
_CAUSAL = "CausalAnalysisPredictor"
_CAUSAL_ROWS = {"Causal MOTIFS": "none", "Causal MOTIFS, TDE": "TDE"}
_COLUMNS = ("R@20", "R@50", "R@100", "mR@20", "mR@50", "mR@100")


def draw_sample_photo(folder: Path) -> Path:
    """Print the image's triplets and its credit, and return the picture drawn in `folder`."""
    photo = sample_photo_path()
    graph = load(names=_NAMES).predict(photo)
    print(listing(graph, LISTED), CREDIT, sep="\n")
    picture = folder / picture_name(graph.id, "png")
    draw(graph, picture)
    return picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=output_path,
        default=Path("output/demo"),
        metavar="DIR",
        help="the output folder (default: %(default)s)",
    )
    parser.add_argument(
        "--scenes",
        type=int,
        default=1000,
        help="scenes to train on, beside those to validate and test (default: %(default)s)",
    )
    parser.add_argument(
        "--vague", action="store_true", help="often label a precise predicate as a common one"
    )
    parser.add_argument("--data-only", action="store_true", help="only generate the scenes")
    parser.add_argument("settings", nargs="*", metavar="KEY VALUE", help="config overrides")


def run(args: argparse.Namespace) -> int:
    out, overrides = args.out, read_overrides(args.settings)
    base = read_shipped_config("scenes_small.yaml") | overrides
    scenes = max(args.scenes, 1)
    logger.info(
        "%sGenerating synthetic scenes in %s.", "" if args.data_only else "[1/4] ", out / "data/vg"
    )
    train = scenes + base["DATASETS.VG_VAL_IMAGES"]
    write_scenes(out / "data/vg", train=train, test=max(scenes // 5, 1), vague=args.vague)
    data = (str(out / "data/vg/VG-SGG-with-attri.h5"),)
    if args.data_only:
        print(data[0])
        return 0
    base |= {f"DATASETS.{split}": data for split in ("TRAIN", "VAL", "TEST")}

    rows = _train_and_test(base, overrides, out)
    print(tabulate(rows, ["Model", "Task", *_COLUMNS], floatfmt=".3f"))
    if not args.vague and base[PREDICTOR] == _CAUSAL:
        print("These labels are never vague, so TDE has no bias to remove; see docs/results.md.")
    (predictions,) = (out / "tests/sgdet_none").glob("inference/*/predictions.jsonl")
    draw(next(iter(read(predictions))), out / "scene.png", top=6)
    print(f"\nA predicted graph: {out / 'scene.png'}\n")
    try:
        print(f"The graph of a real image: {draw_sample_photo(out)}")
    except SggError as error:
        logger.warning("The real image is left out, as its detector needs a download. %s", error)
    return 0


def _train_and_test(base: Settings, overrides: Settings, out: Path) -> list[list[object]]:
    logger.info("[2/4] Training the detector.")
    detector = {"MODEL.RELATION_ON": False, "SOLVER.MAX_ITER": _DETECTOR_STEPS}
    config = make_config(base, detector, overrides=overrides)
    run_training(config.updated({"OUTPUT_DIR": str(out / "detector")}), test=False)

    effects = _CAUSAL_ROWS if base[PREDICTOR] == _CAUSAL else {base[PREDICTOR]: "none"}
    logger.info("[3/4] Training %s on its detections.", next(iter(effects)))
    folders = {"OUTPUT_DIR": out / "motifs", "MODEL.PRETRAINED_DETECTOR_CKPT": out / "detector"}
    config = make_config(base, overrides=overrides)
    run_training(config.updated({key: str(path) for key, path in folders.items()}), test=False)

    logger.info("[4/4] Testing on unseen scenes.")
    rows = []
    with ExitStack() as stack:
        logging.disable(logging.INFO)  # the table replaces the logs of the five tests
        stack.callback(logging.disable, logging.NOTSET)
        for task, protocol in (("SGDet", {}), ("PredCls", _PREDCLS)):
            for name, effect in effects.items():
                own = {
                    EFFECT: effect,
                    "MODEL.WEIGHT": str(out / "motifs"),
                    "OUTPUT_DIR": str(out / "tests" / f"{task}_{effect}".lower()),
                }
                rows.append(_row(name, task, run_test(make_config(base, protocol, overrides=own))))
        own = {PREDICTOR: "FrequencyPredictor", "OUTPUT_DIR": str(out / "frequency")}
        own[METHOD] = "none"
        reports = run_training(make_config(base, _PREDCLS, overrides=own))
    return [*rows, _row("Frequency baseline", "PredCls", reports)]


def _row(name: str, task: str, reports: list[Report]) -> list[object]:
    return [name, task, *(reports[0].metrics[column] for column in _COLUMNS)]
