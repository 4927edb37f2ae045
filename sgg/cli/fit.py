"""`sgg fit`: train a model on a data set, with no config to write."""

import argparse

from sgg.cli.config_options import add_data_arguments, add_set_argument, overrides_of
from sgg.cli.options import output_path
from sgg.cli.train import print_reports
from sgg.config.load import read_overrides
from sgg.structures.errors import ConfigError
from sgg.tasks.scene_graph.fit import fit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="annotations in any known format")
    parser.add_argument(
        "--out", type=output_path, required=True, metavar="RUN", help="the run folder"
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--hold-out",
        default="0.2",
        metavar="SHARE",
        help="the share of the images to test on, if DATA has no test split (default: 0.2)",
    )
    objects = parser.add_mutually_exclusive_group()
    objects.add_argument(
        "--model",
        metavar="MODEL",
        help="fine-tune open-vocab, or a model fitted from it; the best choice for real images",
    )
    objects.add_argument(
        "--detector",
        metavar="HUB_ID",
        help="train no detector, and use this one from the hub, such as facebook/detr-resnet-50",
    )
    objects.add_argument(
        "--detections", metavar="GRAPHS", help="train no detector, and use this file's objects"
    )
    parser.add_argument("--attributes", action="store_true", help="learn the objects' attributes")
    parser.add_argument(
        "--epochs", type=int, help="the epochs of each stage (default: chosen from the data's size)"
    )
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:1 or mps (default: CUDA if there is one)"
    )
    add_set_argument(parser, "override a config key")


def run(args: argparse.Namespace) -> int:
    if args.epochs is not None and args.epochs < 1:
        raise ConfigError(f"--epochs is {args.epochs}. Give 1 or more.")
    flags = read_overrides(["DATASETS.HOLD_OUT", args.hold_out, "MODEL.DEVICE", args.device])
    overrides = flags | overrides_of(args)
    if args.detector:
        overrides["MODEL.DETECTOR.OPTIONS.detector"] = args.detector
    if args.detections:
        overrides["DATASETS.DETECTIONS"] = (args.detections,)
    if args.attributes:
        overrides["MODEL.ATTRIBUTE_ON"] = True
    print_reports(fit(args.data, args.out, overrides, args.epochs, args.model))
    return 0
