"""Test sentence-to-graph retrieval. The same as `sgg test` with TASK retrieval."""

import argparse
import sys

from sgg.cli.main import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--gallery-size", metavar="N", help="sets RETRIEVAL.GALLERY_SIZES")
    args, others = parser.parse_known_args()
    if {"-h", "--help"} & set(others):
        parser.print_help()
    size = ["--set", "RETRIEVAL.GALLERY_SIZES", args.gallery_size] if args.gallery_size else []
    task = ["--set", "TASK", "retrieval", "--config-file", "retrieval.yaml"]  # a later file wins
    sys.exit(main(["test", *task, *size, *others]))
