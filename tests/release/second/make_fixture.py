"""How `stored/` was made. From the root of a checkout of the commit that added it:

    OMP_NUM_THREADS=1 python -m tests.release.second.make_fixture

All data is synthetic, and the stand-in for OWL-ViT has random weights. Runs record absolute paths,
so they are made in a neutral folder.
"""

import itertools
import json
import logging
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

import sgg
from sgg.inference.writers import tracks
from sgg.inference.writers.graphs import GraphWriter
from sgg.io.guard import claim
from tests.inference.test_hub_detector import owl
from tests.io.file_server import Handler
from tests.release import internals, surface
from tests.release.checks import records, trained_tensors, write_records
from tests.release.make_fixture import INTERRUPTED, expect, store
from tests.release.recipe import write_large_file
from tests.release.second import recipe
from tests.tasks.reid.people import write_crops
from tools import api_reference, train_open_vocab

ROOT = Path(sgg.__file__).absolute().parents[1]
_HEAD, _DETECTOR = "MODEL.ROI_RELATION_HEAD", "MODEL.DETECTOR"
_STOPPED = 128 + signal.SIGTERM
# Large, or naming the machine, and never read back.
_DROPPED = """scratch **/tensorboard **/training.png **/*lock **/__pycache__ **/log.txt table/*.png
    table/*.pdf table/*.svg table/*.html table/cache cache/[!cw]* owl-vit/*processor*"""


def write_json(path: str, value: object) -> None:
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def write_video() -> None:
    """A man loses his hat, and then passes a horse."""
    colours = {"man": (200, 40, 40), "horse": (40, 160, 40), "hat": (40, 40, 200)}
    frames = []
    for number in range(12):
        left = 2 + 3 * number
        boxes = {"man": [left, 8, left + 11, 31], "horse": [28, 26, 58, 46]}
        relations = [(0, "riding" if left > 20 else "near", 1)]
        if number < 7:
            boxes["hat"] = [left + 1, 2, left + 10, 7]
            relations.append((0, "wearing", 2))
        photo = Image.new("RGB", (64, 48), (230, 230, 220))
        for label in sorted(boxes):
            ImageDraw.Draw(photo).rectangle(boxes[label], colours[label])
        photo.save(image := f"frames/{number:02}.png")
        shades = {"man": "red", "horse": "green", "hat": "blue"}
        objects = [
            {"id": label, "label": label, "box": box, "attributes": [shades[label]]}
            for label, box in boxes.items()
        ]
        edges = [{"subject": s, "predicate": p, "object": o} for s, p, o in relations]
        frames.append(
            {"id": f"{number:02}.png", "image": image, "width": 64, "height": 48}
            | {"video": "frames", "frame": number, "time": number / 2}
            | {"objects": objects, "relations": edges}
        )

    def without(rows: list[dict], *keys: str) -> list[dict]:
        return [{key: row[key] for key in row if key not in keys} for row in rows]

    write_records("truth.jsonl", frames)
    held_out = without(frames[::6], "image", "video")
    write_records("held_out.jsonl", [row | {"id": f"test {row['id']}"} for row in held_out])
    write_records("tracks.jsonl", without(frames[:3], "image"))  # its crops come from the video
    write_records("boxes.jsonl", without(frames[:7:3], "relations", "video", "frame", "time"))


def write_captioned_scenes() -> None:
    scenes = [*itertools.product(("man", "dog", "cat"), ("on", "under"), ("bed", "car", "boat"))]
    random.Random(0).shuffle(scenes)
    graphs = [
        {"id": number, "objects": [{"label": name, "box": [0, 0, 9, 9]} for name in (who, where)]}
        | {"relations": [{"subject": 0, "predicate": predicate, "object": 1}]}
        for number, (who, predicate, where) in enumerate(scenes)
    ]
    write_records("scenes.jsonl", graphs)
    lines = ("{}\ta {} {} a {}\n".format(number, *scene) for number, scene in enumerate(scenes))
    Path("captions.tsv").write_text("".join(lines))


def write_frequency_models() -> None:
    train = "train --config-file frequency.yaml --skip-test"
    expect(f"""{train} --plugin colour_detector.py {_DETECTOR}.NAME ColourDetector
        {_HEAD}.USE_GT_BOX False OUTPUT_DIR scratch/colours""")
    shutil.move("scratch/colours/model_final.pth", "colours.pth")
    # Enough classes that the table is sparse.
    objects = ["man", "horse", "hat", *(f"thing {number}" for number in range(2900))]
    write_json(
        "scratch/many.json", {"objects": objects, "predicates": ["near", "riding", "wearing"]}
    )
    expect(f"""{train} DATASETS.VOCABULARY scratch/many.json {_HEAD}.USE_GT_BOX True
        {_HEAD}.USE_GT_OBJECT_LABEL True OUTPUT_DIR scratch/sparse""")
    shutil.move("scratch/sparse/model_final.pth", "sparse.pth")


def write_open_vocab() -> None:
    """Train a tiny counterpart of the shipped model, for `sgg fit` to start from."""
    weights = owl(transformers, Path("owl-vit"), "OwlViT") / "model.safetensors"
    # At their initial size, the weights give all patches nearly the same score.
    tensors, generator = load_file(weights), torch.Generator().manual_seed(0)
    for tensor in (each for each in tensors.values() if each.ndim > 1):
        tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
    save_file(tensors, weights, {"format": "pt"})
    detector = {"model": "owl-vit", "width": 16, "references": 8, "hidden_dim": 8, "rank": 4}
    settings = {f"{_DETECTOR}.OPTIONS.{key}": value for key, value in detector.items()} | {
        f"{_DETECTOR}.OPTIONS.dropout": 0,
        f"{_HEAD}.OPTIONS.dropout": 0,
        f"{_HEAD}.OPTIONS.jitter": 0,
        f"{_HEAD}.OPTIONS.hidden_dim": 8,
        "INPUT.MIN_SIZE_TRAIN": 48,
        "INPUT.MIN_SIZE_TEST": 48,
        "MODEL.DEVICE": "cpu",
        "MODEL.ROI_HEADS.SCORE_THRESH": 0,
        "MODEL.ROI_HEADS.FG_IOU_THRESHOLD": 0.1,
        "DATALOADER.NUM_WORKERS": 0,
        "SOLVER.MAX_ITER": 4,
    }
    words = [str(word) for pair in settings.items() for word in ("--set", *pair)]
    words += ["--set-head", "SOLVER.MAX_ITER", "4", "--out", "scratch/open-vocab", "truth.jsonl"]
    with mock.patch.object(sys, "argv", ["train_open_vocab.py", *words]):
        train_open_vocab.main()
    shipped = torch.load("scratch/open-vocab/model_final.pth") | {"training": {}}
    torch.save(shipped, "open-vocab.pth")


@contextmanager
def ctrl_c_in_training() -> Iterator[None]:
    class Interrupt(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if f"iter: {recipe.STOPPED_STEP - 1} " in record.getMessage():
                signal.raise_signal(signal.SIGINT)

    logging.getLogger("sgg").addHandler(handler := Interrupt())
    yield
    logging.getLogger("sgg").removeHandler(handler)


def keep_weights(run: str) -> None:
    save_file(trained_tensors(f"{run}/model_final.pth"), f"expected/{run}.safetensors")


def stop_trainings() -> None:
    """Keep the results of each run when it is not stopped, and then stop the same run."""
    expect(recipe.FIT)
    shutil.move("stopped-fit/model_final.pth", "fitted.pth")
    shutil.move("stopped-fit/verdict.json", "expected")
    with internals.no_retrieval_dropout():
        expect(recipe.TRAIN_RETRIEVAL)
        keep_weights("stopped-retrieval")
        shutil.move("stopped-retrieval/inference/retrieval_test", "expected")
        for run in ("stopped-fit", "stopped-retrieval"):
            shutil.rmtree(run)
            with ctrl_c_in_training():
                expect(recipe.TRAININGS[run], INTERRUPTED)


def stop_reid() -> None:
    """Two processes write a shard each. The expected weights are those of resuming on one."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*torchrun, "-m", __spec__.name], check=True, env=os.environ | {"PYTHONPATH": ROOT}
    )
    shutil.copytree("stopped-reid", "scratch/reid")
    expect(recipe.TRAIN_REID)
    keep_weights("stopped-reid")
    shutil.rmtree("stopped-reid")
    shutil.move("scratch/reid", "stopped-reid")


def stop_predictions() -> None:
    append = GraphWriter.append

    def interrupted(writer: GraphWriter, graph: sgg.SceneGraph, rank: int) -> None:
        append(writer, graph, rank)
        raise KeyboardInterrupt

    for run, command in recipe.PREDICTIONS.items():
        expect(command)
        shutil.move(run, "expected")
        for path in Path("expected", run).glob(".*"):  # the stopped run has the same ones
            path.unlink()
        with mock.patch.object(GraphWriter, "append", interrupted):
            expect(command, INTERRUPTED)
    for command in recipe.DEFAULT_PREDICTIONS.values():
        expect(command)


def stop_video() -> None:
    for name in ("events.csv", "events.jsonl"):
        expect(f"{recipe.PREDICT_VIDEO} --events stopped-video/{name}")
    shutil.move("stopped-video", "expected")
    for path in Path("expected/stopped-video").glob(".*"):
        path.unlink()
    extend = tracks.TrackWriter.extend

    def interrupted(writer: tracks.TrackWriter, graphs: list, progress: tracks.Progress) -> None:
        extend(writer, graphs, progress)
        if progress.tracker.taken == recipe.STOPPED_FRAME:
            raise KeyboardInterrupt

    with (
        mock.patch.object(tracks, "_SECONDS_BETWEEN_SAVES", 0),
        mock.patch.object(tracks.TrackWriter, "extend", interrupted),
    ):
        expect(recipe.PREDICT_VIDEO, INTERRUPTED)
    assert records("stopped-video/tracked.jsonl")


def write_caches(folder: Path) -> None:
    large = write_large_file(folder / "truth.jsonl", folder / "large.jsonl")
    sgg.read(large).table()
    shutil.move("cache/tables", "parsed-cache")
    with internals.same_installation():
        write_json("expected/hits.json", recipe.hits(large))
    shutil.move(*Path("cache/search").iterdir(), "index.sqlite")
    large.unlink()


def write_recognised_output(folder: Path) -> None:
    """Write a file that the log in `cache/written` knows by the mtime that `prepare` gives it."""
    shutil.rmtree("cache/written")
    shutil.copyfile("boxes.jsonl", "written.jsonl")
    recipe.prepare(folder)
    claim(folder / "written.jsonl")


def stop_download() -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.sent = {"file": recipe.DOWNLOAD}, [], 0
        server.resumes = server.tags = True
        server.mishaps = [{"drop_after": recipe.DOWNLOADED}, {"status": 403}]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/file"
        with suppress(sgg.SggError), mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
            internals.download(url, destination=Path("stopped-download/file"))
        server.shutdown()


def write_names() -> None:
    """Of a public class, only the members that docs/api.md names are promised."""
    sections = re.split(r"^### `(?:sgg\.)?(\w+)`$", api_reference.page(), flags=re.MULTILINE)
    named = {
        owner: {*api_reference.MEMBERS.get(owner, "").split()}
        | {*re.findall(r"`(\w+)`", " ".join(re.findall(r"^- (.*?): ", text, re.MULTILINE)))}
        for owner, text in zip(sections[1::2], sections[2::2], strict=True)
    }

    def is_promised(line: str) -> bool:
        kind, name, *rest = line.split()
        *_, owner, member = ["", *name.split("."), *(rest[:1] if kind == "member" else ())]
        is_member = kind == "member" or (kind in surface.OF_PARAMETERS and owner in named)
        return not is_member or member in named[owner]

    lines = filter(is_promised, surface.names())
    Path("expected/names.txt").write_text("\n".join(lines) + "\n")


def make(folder: Path) -> None:
    for name in ("expected", "frames", "scratch"):
        Path(name).mkdir()
    write_names()  # before any plug-in registers its own
    write_video()
    write_captioned_scenes()
    write_crops(Path("people"), "{person}/{view}.png", range(6), range(2))
    recipe.prepare(folder)
    write_open_vocab()
    stop_trainings()
    stop_reid()
    expect(recipe.EXPORT)
    stop_predictions()
    expect(recipe.TABLE)
    write_frequency_models()
    stop_video()
    stop_download()
    write_caches(folder)
    for model in ("fitted.pth", "exported"):
        write_json(f"expected/{Path(model).stem}.json", recipe.predictions_of(model))
    write_json("expected/sparse.json", recipe.sparse_scores())
    write_json("expected/embeddings.json", recipe.embeddings())
    write_json("expected/digests.json", recipe.digests())
    write_recognised_output(folder)

    for pattern in (*_DROPPED.split(), *(path.name for path in recipe.INPUTS.iterdir())):
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def main() -> None:
    if "RANK" in os.environ:  # one of the processes of `stop_reid`
        with ctrl_c_in_training():  # only the first logs, and so gets the signal
            return expect(recipe.TRAIN_REID, INTERRUPTED if os.environ["RANK"] == "0" else _STOPPED)
    changes = subprocess.check_output(["git", "status", "--porcelain", "sgg", "configs"], cwd=ROOT)
    if changes or version("sgg") != recipe.VERSION:
        raise SystemExit(f"{ROOT}: is not a clean checkout of sgg {recipe.VERSION}.")
    store(make, recipe.STORED)


if __name__ == "__main__":
    main()
