"""Train and test sentence-to-graph retrieval. The same as `sgg train` with TASK retrieval."""

import sys

from sgg.cli.main import main

if __name__ == "__main__":
    task = ["--set", "TASK", "retrieval", "--config-file", "retrieval.yaml"]  # a later file wins
    sys.exit(main(["train", *task, *sys.argv[1:]]))
