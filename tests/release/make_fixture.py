"""How `stored/` was made, with the code of release 257a6f7. From the repository's root:

    git worktree add --detach ../release 257a6f7
    cd tests && PYTHONPATH=../../release OMP_NUM_THREADS=1 python -m release.make_fixture

It imports the release's modules, so once those have moved, take this folder from the commit that
added it. All data is synthetic. Runs record absolute paths, so they are made in a neutral folder.
"""

import logging
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from json import dumps
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import sgg
from sgg.data.synthetic import draw_scene
from sgg.inference.writers.graphs import GraphWriter

from . import recipe, surface
from .internals import run

RELEASE = Path(sgg.__file__).absolute().parents[1]
INTERRUPTED = 130
# Large, or naming the machine, and never read back.
_DROPPED = """detector tested table/cache **/tensorboard **/training.png **/*lock **/__pycache__
    table/*.png table/*.pdf table/*.svg table/*.html cache"""


def expect(command: str, status: int = 0) -> None:
    with mock.patch.object(sys, "argv", ["sgg", *command.split()]):  # which run.json records
        if (found := run(command)) != status:
            raise SystemExit(f"sgg {command}: exit status {found}, not {status}")


def write_data() -> None:
    graphs = []
    for number in range(6):
        graph = draw_scene(scene := Path("scene.jpg"), np.random.default_rng(number))
        photo = Path(f"photos/{number}.png").absolute()  # PNG decodes alike everywhere
        photo.parent.mkdir(exist_ok=True)
        Image.open(scene).resize((96, 80)).quantize(32).convert("RGB").save(photo)
        scene.unlink()
        halved = {"width": 96, "height": 80, "boxes": graph.boxes / 2}
        graphs.append(replace(graph, id=photo.name, image=photo, **halved))
    sgg.write("train.jsonl", graphs[:4])
    sgg.write("test.jsonl", graphs[4:])

    def guessed(graph: sgg.SceneGraph) -> sgg.SceneGraph:
        predicates = graph.predicates.copy()
        predicates[1::3] = "on"
        scores = 1 - np.arange(len(predicates), dtype=np.float32) / 8
        return replace(graph, predicates=predicates, relation_scores=scores)

    sgg.write("guesses.jsonl", map(guessed, graphs[4:]))
    labels = ("man", "horse", "hat")
    with Path("boxes.jsonl").open("w") as file:
        for graph in graphs[:4]:
            boxes = zip(graph.boxes.tolist(), labels, strict=False)
            objects = [{"box": box, "label": label} for box, label in boxes]
            print(
                dumps({"id": graph.id, "image": f"photos/{graph.id}", "objects": objects}),
                file=file,
            )


def stop_training() -> None:
    """Keep the weights of a run that was not stopped, then stop the same run with Ctrl-C."""
    expect(recipe.TRAIN)
    weights = torch.load("stopped-training/model_final.pth")["model"]
    trained = {n: t.contiguous() for n, t in weights.items() if not n.startswith("detector.")}
    save_file(trained, "expected/weights.safetensors")
    shutil.rmtree("stopped-training")

    class Interrupt(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if f"iter: {recipe.STOPPED_STEP - 1} " in record.getMessage():
                signal.raise_signal(signal.SIGINT)

    logging.getLogger("sgg").addHandler(handler := Interrupt())
    expect(recipe.TRAIN, INTERRUPTED)
    logging.getLogger("sgg").removeHandler(handler)


def stop_prediction(command: str, *, after: str) -> None:
    append = GraphWriter.append

    def interrupted(journal: GraphWriter, graph: sgg.SceneGraph, rank: int) -> None:
        append(journal, graph, rank)
        if graph.id == after:
            raise KeyboardInterrupt

    with mock.patch.object(GraphWriter, "append", interrupted):
        expect(command, INTERRUPTED)


def stop_predictions() -> None:
    # Two photos are in a finished feature file, and a third waits in its hidden folder.
    expect(f"predict photos/0.png photos/1.png {recipe.PREDICT_OPTIONS}")
    stop_prediction(recipe.PREDICT, after="2.png")
    expect(recipe.PREDICT_STARTER)
    shutil.move("stopped-starter", "expected/starter")
    stop_prediction(recipe.PREDICT_STARTER, after="1.png")


def write_names() -> None:
    """Of a public class, only the members that the manual names are promised."""

    def is_promised(line: str) -> bool:
        kind, owner, *rest = line.split()
        if kind != "member":
            return True
        page = RELEASE / "docs" / ("extending.md" if "plugins" in owner else "python.md")
        code = re.findall(r"```.*?```|`[^`]+`", page.read_text("utf-8"), re.DOTALL)
        return rest[0] in re.findall(r"\w+", " ".join(code))

    lines = filter(is_promised, surface.names())
    Path("expected/names.txt").write_text("\n".join(lines) + "\n")


def make(folder: Path) -> None:
    Path("expected").mkdir()
    write_names()  # before any plug-in registers its own
    write_data()
    recipe.prepare(folder)
    expect(recipe.TRAIN_DETECTOR)
    shutil.move("detector/model_best.pth", "detector.pth")  # it has no optimizer state
    expect(recipe.TRAIN_MODEL)
    stop_training()
    stop_predictions()
    expect(recipe.TEST_WITH_CACHE)
    shutil.rmtree("tested")
    large = recipe.write_large_file(folder / "train.jsonl", folder / "large.jsonl")
    sgg.read(large).table()
    shutil.move("cache/tables", "parsed-cache")
    large.unlink()
    Path("expected/digests.json").write_text(dumps(surface.digests(folder), indent=1) + "\n")

    before = set(folder.iterdir())
    runpy.run_path("program.py")
    shutil.move("program.json", "expected")
    for path in set(folder.iterdir()) - before:
        path.unlink()

    expect(recipe.TABLE)
    expect(recipe.CONVERT)
    expect(recipe.TRAIN_PLUGINS)
    expect(recipe.TEST_PLUGINS)
    shutil.move("tested/inference/train", "expected/plugins")

    for pattern in (*_DROPPED.split(), *(path.name for path in recipe.INPUTS.iterdir())):
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def store(make: Callable[[Path], None], stored: Path) -> None:
    """Run `make` in a neutral folder, and copy that folder to `stored`."""
    if stored.exists():
        raise SystemExit(f"{stored}: exists, and is never replaced.")
    folder = Path(tempfile.gettempdir(), "sgg-release")
    folder.mkdir()
    os.environ["SGG_CACHE_DIR"] = str(folder / "cache")
    os.chdir(folder)
    try:
        make(folder)
        shutil.copytree(folder, stored)
    finally:
        os.chdir(RELEASE)
        shutil.rmtree(folder)


def main() -> None:
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=RELEASE)
    if (commit.decode().strip(), version("sgg")) != (recipe.COMMIT, recipe.VERSION):
        raise SystemExit(f"{RELEASE}: is not a clean checkout of {recipe.COMMIT}. Set PYTHONPATH.")
    store(make, recipe.STORED)


if __name__ == "__main__":
    main()
