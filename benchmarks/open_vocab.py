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
from sgg.models.relation.predicate_map import is_verb
from sgg.structures.boxes import iou
from sgg.structures.graph import SceneGraph, names

METRICS = ("R@20", "R@50", "R@100", "mR@50")
EVERYTHING = {"min_score": 0, "min_object_score": 0}
LEFT_AND_RIGHT = ("to the left of", "to the right of")
COLOURS = "white black blue brown green red gray yellow orange pink silver tan purple".split()  # noqa: SIM905
USUAL = 0.1  # the share of a label pair's verbs from which one counts as usual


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
            usual = [verb for verb, count in seen.items() if count >= USUAL * seen.total()]
            if len(usual) > 1 and predicate in usual and pair[0] != pair[1]:
                cases.append((graph, pair, predicate))
    photos = list({graph.id: graph for graph, *_ in cases}.values())
    verbs = [*filter(is_verb, sgg.load(args.model).vocabulary.predicates)]

    def says(graph: SceneGraph, pair: object, predicate: str) -> bool:
        return predicate in graph.predicates[(graph.pairs == pair).all(1)]

    rows = []
    for title, predicates in (("Verbs only", verbs), ("All", None)):
        for verifies in (False, True):
            model = sgg.load(args.model, predicates=predicates, verify=verifies)
            whole = {graph.id: graph for graph in model.predict_many(boxes=photos, top=None)}
            two = (replace(graph.select_objects(pair), extras=None) for graph, pair, _ in cases)
            alone = zip(model.predict_many(boxes=two), cases, strict=True)
            in_photo = np.mean([says(whole[graph.id], *case) for graph, *case in cases])
            by_itself = np.mean([says(graph, (0, 1), case[2]) for graph, case in alone])
            rows.append([title, verifies, by_itself, in_photo])
    print(f"{len(cases)} pairs in {len(photos)} photos.")
    headers = ["Predicates", "--verify", "The pair alone", "Among all true boxes"]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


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
