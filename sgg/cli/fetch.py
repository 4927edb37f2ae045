"""`sgg fetch`: download data or models in advance, for offline machines."""

import argparse
import logging
from pathlib import Path

from sgg.data.tools import fetching
from sgg.formats.catalog import vg_folder
from sgg.io import hub
from sgg.structures.errors import ConfigError, SggError

logger = logging.getLogger(__name__)

_HUB_MODELS = {
    "open-vocab": (hub.OPEN_VOCAB_DETECTOR, hub.STARTER_TEXT_MODEL),
    "starter": (hub.STARTER_DETECTOR, hub.STARTER_TEXT_MODEL),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        type=str.lower,
        choices=("vg150", *_HUB_MODELS),
        help="Visual Genome (into $SGG_DATA_DIR/vg), or a model's weights (into the hub's cache)",
    )
    parser.add_argument(
        "--from",
        dest="copies",
        type=Path,
        nargs="+",
        default=[],
        metavar="PATH",
        help="use these local files or folders, and download nothing",
    )
    parser.add_argument(
        "--verify", action="store_true", help="also download SigLIP, for `sgg predict --verify`"
    )
    parser.add_argument("--mirror", metavar="URL", help="download vg150's files from this address")
    parser.add_argument(
        "--no-photos", action="store_true", help="leave out vg150's 14 GB of images"
    )


def run(args: argparse.Namespace) -> int:
    return _vg150(args) if args.what == "vg150" else _model(args)


def _model(args: argparse.Namespace) -> int:
    if args.mirror or args.no_photos:
        raise ConfigError("--mirror and --no-photos are for vg150. HF_ENDPOINT names a hub mirror.")
    for repo in (*_HUB_MODELS[args.what], *[hub.VERIFIER] * args.verify):
        folder = hub.adopt_snapshot(repo, args.copies) if args.copies else hub.snapshot(repo)
        print(f"{repo}: {folder}")
    return 0


def _vg150(args: argparse.Namespace) -> int:
    if args.verify:
        raise ConfigError("--verify is for open-vocab and starter. Leave it out.")
    remotes = fetching.ANNOTATIONS + (() if args.no_photos else fetching.PHOTOS)
    for path in args.copies:
        if not any(fetching.find_copy(remote, [path]) for remote in remotes):
            listed = ", ".join(remote.name for remote in remotes)
            raise ConfigError(f"{path}: is none of {listed}, and holds none. Check its name.")
    folder, outcomes = vg_folder(), []
    for remote in remotes:
        copy = fetching.find_copy(remote, args.copies)
        if args.copies and not copy:
            if not (folder / (remote.unpacks_to or remote.name)).exists():
                logger.warning("%s is still missing from %s", remote.name, folder)
            continue
        try:
            print(f"{remote.name}: {fetching.fetch(remote, folder, copy=copy, mirror=args.mirror)}")
            outcomes.append(True)
        except SggError as error:
            logger.error("%s", error)
            outcomes.append(False)
    if all(outcomes):
        return 0
    logger.info("`sgg fetch vg150 --from PATH` takes a copy that you got by hand, and checks it.")
    return 1 if any(outcomes) else 2
