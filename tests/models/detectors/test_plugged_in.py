import json
import subprocess
import sys

import sgg
from tests import tiny

PLUGIN = """
from dataclasses import dataclass

from torch import nn

from sgg.plugins import DETECTORS, Detector


@DETECTORS.register("Corners")
class Corners(Detector):
    @dataclass(frozen=True)
    class Options:
        score: float = 0.5

    channels, strides = 4, (8,)

    def __init__(self, setup, options):
        super().__init__(setup, options)
        self.conv = nn.Conv2d(3, 4, 8, stride=8)

    def feature_maps(self, batch):
        return [self.conv(batch.pixels)]

    def find(self, photo):
        return [[0, 0, 30, 30], [20, 20, 60, 70]], ["square", "circle"], [0.9, self.options.score]
"""
COMMANDS = """
import json, sys
from sgg.cli.main import main
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
"""


def test_a_detector_of_the_users_works_in_every_command(scenes, tmp_path):
    (tmp_path / "corners.py").write_text(PLUGIN)
    chosen = {"MODEL.DETECTOR.NAME": "Corners", "MODEL.DETECTOR.OPTIONS.score": 0.75}
    settings = [word for pair in chosen.items() for word in ("--set", *map(str, pair))]
    data, other = str(scenes["DATASETS.TEST"]), ["MODEL.DETECTOR.OPTIONS.score", "0.25"]
    commands = [
        ["train", *tiny.words(scenes, "sgdet", chosen, {"OUTPUT_DIR": "run"})],
        ["test", "--model", "run", "--out", "again", *other],
        ["fit", data, "--out", "fit", "--epochs", "1", "--hold-out", "0", *settings],
        ["predict", data, "--model", "fit", "--out", "graphs.jsonl"],
    ]
    commands = [[name, "--plugin", "corners.py", *rest] for name, *rest in commands]
    program = [sys.executable, "-c", COMMANDS, json.dumps(commands)]
    subprocess.run(program, cwd=tmp_path, env=tiny.environment(), check=True)
    for path, score in [
        ("run/inference/test/predictions.jsonl", 0.75),
        ("again/inference/test/predictions.jsonl", 0.25),
        ("graphs.jsonl", 0.75),
    ]:
        graph = next(iter(sgg.read(tmp_path / path)))
        assert graph.labels.tolist() == ["square", "circle"]
        assert graph.object_scores[1] == score and len(graph.pairs)
