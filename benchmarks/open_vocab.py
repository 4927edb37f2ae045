"""The accuracy of `open-vocab` on real photos: python -m benchmarks.open_vocab JOB TRUTH ...

recall    SGDet with the names of --names, and again for each --wordings file
predcls   PredCls, beside the starter
colours   the best colour of the found objects that have exactly one
verify    the first verb of true pairs that have several usual ones in --train, with and without
"""

import argparse
import json
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from tabulate import tabulate

import sgg
from sgg.query.predicates import is_verb
from sgg.structures.boxes import iou
from sgg.structures.graph import SceneGraph, names

METRICS = ("R@20", "R@50", "R@100", "mR@50")
EVERYTHING = {"min_score": 0, "min_object_score": 0}
LEFT_AND_RIGHT = ("to the left of", "to the right of")
COLOURS = "white black blue brown green red gray yellow orange pink silver tan purple".split()  # noqa: SIM905
USUAL = 4  # the commonest verbs of a pair of labels


def recall(truth: list[SceneGraph], args: argparse.Namespace) -> None:
    def row(title: str, wanted: list[SceneGraph], predicates: list[str] | None) -> list[object]:
        model = sgg.load(args.model, names=f"@{args.names}", predicates=predicates)
        scores = sgg.score(wanted, list(model.predict_many(wanted, **EVERYTHING)), "sgdet")
        return [title, *(scores[metric] for metric in (*METRICS, "mAP50"))]

    rows = [row("The model's own", truth, None)]
    if args.wordings:
        rows.append(row("The true ones", truth, sorted({p for g in truth for p in g.predicates})))
    for path in args.wordings:
        other = json.loads(path.read_text(encoding="utf-8"))
        reworded = [replace(g, predicates=names(map(other.get, g.predicates))) for g in truth]
        rows.append(row(path.name, reworded, [*other.values()]))
    print(tabulate(rows, ["Predicates", *METRICS, "mAP50"], "github", floatfmt=".3f"))


def predcls(truth: list[SceneGraph], args: argparse.Namespace) -> None:
    rows = []
    for name in (args.model, "starter"):
        scores = sgg.score(truth, list(sgg.load(name).predict_many(boxes=truth)), "predcls")
        rows.append([name, *(scores[metric] for metric in METRICS)])
    print(tabulate(rows, ["Model", *METRICS], "github", floatfmt=".3f"))


def colours(truth: list[SceneGraph], args: argparse.Namespace) -> None:
    model = sgg.load(args.model, names=f"@{args.names}" if args.names else ())
    found = model.predict_many(truth, **EVERYTHING, min_attribute_score=0, max_attributes=None)
    least, outcomes = model.pipeline.thresholds.min_attribute_score, []
    for wanted, graph in zip(truth, found, strict=True):
        for box, label, listed in zip(wanted.boxes, wanted.labels, wanted.attributes, strict=True):
            fits = iou(graph.boxes, box) * (graph.labels == label)
            if len(true := {*listed} & {*COLOURS}) == 1 and fits.max(initial=0) >= 0.5:
                row = (fits >= 0.5).argmax()
                scored = zip(graph.attributes[row], graph.attribute_scores[row], strict=True)
                best, score = next(each for each in scored if each[0] in COLOURS)
                outcomes.append((best in true, score > least, best in true and score > least))
    right, written, both = np.mean(outcomes, 0)
    print(f"{len(outcomes)} objects. The best colour is right for {right:.1%}.")
    print(f"The defaults write a colour for {written:.1%}, and {both / written:.1%} are right.")


def verify(truth: list[SceneGraph], args: argparse.Namespace) -> None:
    counts = defaultdict(Counter)
    for graph in (graph for source in args.train for graph in sgg.read(source)):
        for subject, predicate, target in graph.triplets():
            counts[subject, target][predicate] += is_verb(predicate)
    cases = []
    for graph in truth:
        for pair, predicate in zip(graph.pairs, graph.predicates, strict=True):
            seen = +counts[tuple(graph.labels[pair])]
            usual = [verb for verb, _ in seen.most_common(USUAL)]
            if len(usual) > 1 and predicate in usual and pair[0] != pair[1]:
                cases.append((graph, pair, predicate))
    verbs = [*filter(is_verb, sgg.load(args.model).vocabulary.predicates)]
    by_counts = [(+counts[tuple(g.labels[pair])]).most_common(1)[0][0] for g, pair, _ in cases]
    rows = [["Counts", np.mean([v == case[2] for v, case in zip(by_counts, cases, strict=True)])]]
    for title, verifies in (("The head", False), ("With --verify", True)):
        model = sgg.load(args.model, predicates=verbs, verify=verifies)
        two = (replace(graph.select_objects(pair), extras=None) for graph, pair, _ in cases)
        graphs = zip(model.predict_many(boxes=two, keep_mirrored=True), cases, strict=True)
        right = [case[2] in g.predicates[g.pairs[:, 0] == 0] for g, case in graphs]
        rows.append([title, np.mean(right)])
    print(tabulate(rows, [f"{len(cases)} pairs", "Right verb first"], "github", floatfmt=".3f"))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (recall, predcls, colours, verify)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("truth", help="a graph file with photos")
    parser.add_argument("--model", default="open-vocab")
    parser.add_argument("--names", help="a file with one label a line")
    parser.add_argument("--wordings", type=Path, nargs="+", default=[], help="JSON, true: other")
    parser.add_argument("--train", nargs="+", default=[], help="graph files")
    arguments = parser.parse_args()
    graphs = [graph.without_predicates(LEFT_AND_RIGHT) for graph in sgg.read(arguments.truth)]
    jobs[arguments.job](graphs, arguments)
