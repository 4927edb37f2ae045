"""`sgg export`: write a model as ONNX."""

import argparse
import logging

from sgg.cli.options import output_path
from sgg.cli.predict import add_model_options, model_options
from sgg.export.api import TOLERANCE, export, require_exporter, require_free, sample_photos
from sgg.inference.export_folder import find_export
from sgg.inference.inputs import photos_under
from sgg.inference.predictor import load
from sgg.inference.torch_pipeline import TorchPipeline
from sgg.io.images import open_photo
from sgg.io.text import UTF8
from sgg.structures.errors import ConfigError, PhotoError
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

MAX_CHECKED = 100  # images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", metavar="MODEL", help="open-vocab, starter, a checkpoint, a run folder or a hub id"
    )
    add("--out", type=output_path, required=True, metavar="DIR", help="the export's folder")
    add("--overwrite", action="store_true", help="replace an export that is there")
    add_model_options(parser)
    add(
        "--check-on",
        nargs="+",
        metavar="PATH",
        help="images or folders on which to compare the export with the model (default: a sample)",
    )
    add("--encoding", default=UTF8, help="of an @FILE, such as cp1252 (default: UTF-8)")


def run(args: argparse.Namespace) -> int:
    require_exporter()
    if find_export(args.model):
        raise ConfigError(f"{args.model}: is an export already. Name a checkpoint.")
    require_free(args.out, overwrite=args.overwrite)
    paths = list(photos_under(args.check_on).values()) if args.check_on else []
    if args.check_on and not 1 <= len(paths) <= MAX_CHECKED:
        raise PhotoError(f"--check-on names {len(paths)} images. Name 1 to {MAX_CHECKED}.")
    photos = [*map(open_photo, paths)] or sample_photos()
    options = model_options(args)
    if options["settings"].setdefault("DTYPE", "float32") != "float32":
        raise ConfigError("An export computes in float32. Leave out --set DTYPE.")

    pipeline = load(args.model, device="cpu", **options).pipeline
    assert isinstance(pipeline, TorchPipeline)
    differences = export(pipeline, args.out, photos)
    for protocol, each in differences.items():
        print(
            f"{protocol}: the export has {each.same} of torch's {each.compared} best triplets, and "
            f"their scores differ by at most {each.score:.1e}."
        )
        if each.is_rounding and each.close < each.compared:
            print(f"  {each.close} are within {TOLERANCE}. A near tie can change a few triplets.")
        if not each.compared:
            logger.warning("%s: found no triplet to compare. Add --check-on IMAGE.", protocol)
    if not all(each.is_rounding for each in differences.values()):
        logger.error(
            "%s: is written, but over a fifth of its triplets are not the model's, or differ by "
            "more than %g in their score. Do not rely on it.",
            *(args.out, TOLERANCE),
        )
        return 1
    if Protocol.SGDET in differences:
        print(f"Wrote {args.out}. To use it: sgg predict photo.jpg --model {args.out}")
    else:
        print(f"Wrote {args.out}. To use it: sgg predict --boxes GRAPHS --model {args.out}")
    return 0
