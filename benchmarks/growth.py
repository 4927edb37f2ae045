"""How the commands' CPU time grows with the job, for `python -m benchmarks.scoring --growth`."""

import contextlib
import io
import json
import math
import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from sgg.cli.main import main

MAX_RATIO = 15
SIDE = 2000  # pixels, however many objects they hold
SCORED = ["truth.jsonl", "a.jsonl", "--protocol=sgdet"]
COMMANDS = {
    "score": ["score", *SCORED],
    "compare": ["compare", "truth.jsonl", "b.jsonl", *SCORED[1:]],
    "score --report": ["score", *SCORED, "--report=report.html"],
    "check": ["data", "check", "truth.jsonl", "--no-photos"],
    "convert": ["data", "convert", "truth.jsonl", "converted.jsonl"],
}


@dataclass(frozen=True)
class Job:
    """The size of a made-up test set. An image has as many relations as objects."""

    images: int = 200
    objects: int = 20
    labels: int = 150
    predicates: int = 50
    strange_names: int = 0  # predicted labels and predicates that the ground truth lacks

    def times_ten(self, *fields: str) -> "Job":
        return replace(self, **{name: 10 * getattr(self, name) for name in fields})


# Each row has a job, and what is multiplied. More names need more images to occur in.
ROWS = {
    "200 images": (Job(), ["images"]),
    "100 objects an image": (Job(images=10, objects=100), ["objects"]),
    "1,000 objects an image": (Job(images=3, objects=1000), ["objects"]),
    "1,000 objects of one label": (Job(3, 1000, labels=1, predicates=1), ["objects"]),
    "1,000 labels": (Job(labels=1000), ["labels", "images"]),
    "1,000 predicates": (Job(predicates=1000), ["predicates", "images"]),
    "3,000 names that the truth lacks": (
        Job(labels=300, strange_names=3000),
        ["labels", "strange_names", "images"],
    ),
}


def write_files(job: Job) -> None:
    """Write a ground truth, and two models' predictions that get about half of it right."""
    random = np.random.default_rng(0)
    lines: dict[str, list[str]] = {"truth": [], "a": [], "b": []}
    for image in range(job.images):
        corners = random.uniform(0, SIDE - 200, (job.objects, 2))
        boxes = np.c_[corners, corners + random.uniform(20, 200, corners.shape)]
        labels, predicates = (
            np.array([f"{kind} {n}" for n in random.integers(count, size=job.objects)], object)
            for kind, count in (("thing", job.labels), ("verb", job.predicates))
        )
        for name, written in lines.items():
            wrong = (name != "truth") & (random.random((3, job.objects)) < 0.2)
            said = [
                np.where(mistaken, _mistakes(names, job, random), names).tolist()
                for names, mistaken in ((labels, wrong[0]), (predicates, wrong[1]))
            ]
            moved = (boxes + 60 * wrong[2, :, None]).round().tolist()
            scores = random.random(job.objects).round(4).tolist()
            objects = [
                {"label": label, "box": box} for label, box in zip(said[0], moved, strict=True)
            ]
            relations = [
                {"subject": n, "predicate": predicate, "object": (n + 1) % job.objects}
                for n, predicate in enumerate(said[1])
            ]
            for rows in (objects, relations) if name != "truth" else ():
                for row, score in zip(rows, scores, strict=True):
                    row["score"] = score
            size = {"width": SIDE, "height": SIDE}
            written.append(
                json.dumps({"id": image, **size, "objects": objects, "relations": relations})
            )
    for name, written in lines.items():
        Path(f"{name}.jsonl").write_text("\n".join(written), encoding="utf-8")


def _mistakes(names: np.ndarray, job: Job, random: np.random.Generator) -> np.ndarray:
    if not job.strange_names:
        return random.permutation(names)
    return np.array(
        [f"odd {n}" for n in random.integers(job.strange_names, size=len(names))], object
    )


def cpu_seconds(job: Job, repeats: int) -> list[float]:
    """Return each command's least time. No run finds the table of an earlier one in the cache."""
    best = dict.fromkeys(COMMANDS, math.inf)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_files(job)
        for repeat in range(repeats):
            for name, words in COMMANDS.items():
                os.environ["SGG_CACHE_DIR"] = f"{folder}/cache/{repeat} {name}"
                said, start = io.StringIO(), time.process_time()
                with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                    status = main(words)
                best[name] = min(best[name], time.process_time() - start)
                if status > (name == "check"):  # which finds faults in made-up names
                    raise RuntimeError(said.getvalue())
    return list(best.values())


def report(repeats: int) -> int:
    """Print each time and its multiple, and return the exit status."""
    cpu_seconds(Job(images=2), 1)  # imports all that the commands need
    rows, worst = [], 0.0
    for name, (job, fields) in ROWS.items():
        small, large = (cpu_seconds(each, repeats) for each in (job, job.times_ten(*fields)))
        ratios = np.divide(large, small)
        rows.append([name, *(f"{r:.1f} ({s:.2f} s)" for r, s in zip(ratios, large, strict=True))])
        worst = max(worst, *ratios)
    print(tabulate(rows, ["ten times", *COMMANDS], "github"))
    print(f"The largest multiple is {worst:.1f}, and the bound is {MAX_RATIO}.")
    return int(worst > MAX_RATIO)
