"""How well `sgg search` finds photos, for sentences made from a data set's true triplets.

python -m benchmarks.search_quality TRUTH                      # exact hits in the true graphs
python -m benchmarks.search_quality TRUTH --predictions FILE   # a model's graphs beside SigLIP
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from tabulate import tabulate

import sgg
from sgg.query.parser import parse
from sgg.query.ranking import ranked, scores
from sgg.query.words import label_key, label_keys, singular
from sgg.structures.graph import SceneGraph, Triplet

# Written out, so that the sentences do not come from the rules that read them.
PRESENT_AND_PAST = {
    "wearing": ("wears", "wore"),
    "holding": ("holds", "held"),
    "sitting": ("sits", "sat"),
    "standing": ("stands", "stood"),
    "riding": ("rides", "rode"),
    "walking": ("walks", "walked"),
    "carrying": ("carries", "carried"),
    "hanging": ("hangs", "hung"),
    "lying": ("lies", "lay"),
    "eating": ("eats", "ate"),
    "covering": ("covers", "covered"),
    "looking": ("looks", "looked"),
    "flying": ("flies", "flew"),
    "watching": ("watches", "watched"),
    "using": ("uses", "used"),
    "crossing": ("crosses", "crossed"),
    "swinging": ("swings", "swung"),
    "growing": ("grows", "grew"),
    "driving": ("drives", "drove"),
    "playing": ("plays", "played"),
    "talking": ("talks", "talked"),
    "pulling": ("pulls", "pulled"),
}


def in_tense(predicate: str, tense: int) -> str:
    verb, space, rest = predicate.partition(" ")
    if verb in PRESENT_AND_PAST:
        return PRESENT_AND_PAST[verb][tense] + space + rest
    return f"{('is', 'was')[tense]} {predicate}"


def plural(label: str) -> str:
    if label.endswith(("s", "people", "men", "children", "feet", "teeth")):
        return label
    if label.endswith("man"):
        return label[:-3] + "men"
    if label.endswith("y") and label[-2] not in "aeiou":
        return label[:-1] + "ies"
    return label + ("es" if label.endswith(("ch", "sh", "x")) else "s")


WORDINGS: dict[str, Callable[[str, str, str], str]] = {
    "man riding horse": lambda s, p, o: f"{s} {p} {o}",
    "A man is riding a horse.": lambda s, p, o: f"A {s} is {p} a {o}.",
    "the man rides the horse": lambda s, p, o: f"the {s} {in_tense(p, 0)} the {o}",
    "a man rode a horse": lambda s, p, o: f"a {s} {in_tense(p, 1)} a {o}",
    "men riding horses": lambda s, p, o: f"{plural(s)} {p} {plural(o)}",
    "there is a man that is riding a horse": lambda s, p, o: f"there is a {s} that is {p} a {o}",
}


def photos_by_triplet(graphs: Iterable[SceneGraph]) -> dict[Triplet, set[int]]:
    """Return the graphs that have each triplet. A plural label counts as its singular."""
    found = defaultdict(set)
    for number, graph in enumerate(graphs):
        for (s, o), predicate in zip(graph.pairs, graph.predicates, strict=True):
            if s != o:
                found[singular(graph.labels[s]), predicate, singular(graph.labels[o])].add(number)
    return dict(found)


def exact_hits(graphs: list[SceneGraph], ignored: list[str]) -> None:
    """Print the precision and recall of exact hits, and how many a reversed sentence finds."""
    truth, index = photos_by_triplet(graphs), sgg.open_index(graphs)
    wider = defaultdict(set)  # where "person" is right for a man, and "bike" for a bicycle
    for (s, p, o), photos in truth.items():
        for first in label_keys(s):
            for last in label_keys(o):
                wider[first, p, last] |= photos
    asked = {t for graph in graphs for t in graph.triplets() if t[1] not in ignored}
    asked = {(s, p, o) for s, p, o in asked if (singular(s), p, singular(o)) in truth}

    def found(text: str) -> set[int]:
        pattern = index.names.pattern(parse(text, index.tagger))
        return {hit.number for hit in ranked(index, pattern, exact_only=True)}

    rows = []
    for example, wording in WORDINGS.items():
        n: Counter[str] = Counter()
        for s, p, o in asked:
            hits, literal = found(wording(s, p, o)), truth[singular(s), p, singular(o)]
            true = wider[label_key(s), p, label_key(o)]
            one_way = true - wider[label_key(o), p, label_key(s)]
            n.update(hits=len(hits), true=len(true), right=len(hits & true))
            n.update(literal=len(hits & literal), one_way=len(one_way))
            n.update(reversed=len(found(wording(o, p, s)) & one_way))
        shares = n["right"] / n["hits"], n["right"] / n["true"], n["literal"] / n["hits"]
        rows.append((example, *shares, f"{n['reversed']} of {n['one_way']}"))
    headers = f"{len(asked):,} triplets", "Precision", "Recall", "Same label", "Found in reverse"
    print(tabulate(rows, headers, floatfmt=".3f"))


def average_precision(values: np.ndarray, relevant: set[int]) -> float:
    """Return the AP of a ranking. Photos with equal scores all take the last of their places."""
    own = values[[*relevant]]
    return float(np.mean([(own >= value).sum() / (values >= value).sum() for value in own]))


def siglip_scores(graphs: list[SceneGraph], sentences: list[str]) -> np.ndarray:
    """Return (sentences, photos) cosines of SigLIP's embeddings."""
    import torch
    from PIL import Image
    from transformers import AutoModel, PreTrainedTokenizerFast

    name = "google/siglip-base-patch16-224"
    model = AutoModel.from_pretrained(name)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)

    def embed(graph: SceneGraph) -> torch.Tensor:
        photo = Image.open(graph.image).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC)
        pixels = torch.from_numpy(np.asarray(photo, np.float32) / 127.5 - 1).permute(2, 0, 1)
        return model.vision_model(pixels[None]).pooler_output

    with torch.inference_mode():
        photos = torch.cat([*map(embed, graphs)])
        ids = tokenizer(sentences, padding="max_length", max_length=64, return_tensors="pt")
        texts = torch.cat([model.text_model(i).pooler_output for i in ids["input_ids"].split(16)])
    unit = torch.nn.functional.normalize
    return (unit(texts) @ unit(photos).T).numpy()


def beside_siglip(graphs: list[SceneGraph], predictions: str, ignored: list[str]) -> None:
    """Print the mean average precision of both searches, for several kinds of query."""
    truth = {t: p for t, p in photos_by_triplet(graphs).items() if t[1] not in ignored}
    by_id = {graph.id: graph for graph in sgg.read(predictions)}
    index = sgg.open_index(by_id[graph.id] for graph in graphs)
    common = sorted(t for t, photos in truth.items() if len(photos) > 1)
    one_way = [t for t in common if t[::-1] not in truth]
    asked = sorted({*common, *(t[::-1] for t in one_way)})
    sentences = [f"a {s} {p} a {o}" for s, p, o in asked]
    ours = np.stack([scores(index, parse(text, index.tagger)) for text in sentences])
    theirs = siglip_scores(graphs, [f"a photo of {text}" for text in sentences])
    searches = [dict(zip(asked, values, strict=True)) for values in (ours, theirs)]
    known = index.names.pattern
    in_vocabulary = [t for t in common if all(known(parse(" ".join(t))).exact().labels)]

    def mean_ap(title: str, triplets: list[Triplet], way: int = 1) -> list[object]:
        means = (
            np.mean([average_precision(values[t[::way]], truth[t]) for t in triplets])
            for values in searches
        )
        return [title, len(triplets), *means]

    rows = [
        mean_ap("mAP, triplets in two photos or more", common),
        mean_ap("mAP, those whose labels the model predicted anywhere", in_vocabulary),
        mean_ap("mAP of the reversed sentences (lower is better)", one_way, -1),
    ]
    signs = (
        [np.sign(values[t] - values[t[::-1]])[n] for t in one_way for n in truth[t]]
        for values in searches
    )
    shares = ((1 + np.mean(each)) / 2 for each in signs)
    rows.append(["A true photo scores above its reverse (ties: half)", len(one_way), *shares])
    print(tabulate(rows, ("", "Queries", "sgg search", "SigLIP"), floatfmt=".3f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truth")
    parser.add_argument("--predictions")
    parser.add_argument("--without", nargs="+", default=[], help="predicates not to ask for")
    args = parser.parse_args()
    graphs = list(sgg.read(args.truth))
    if args.predictions:
        beside_siglip(graphs, args.predictions, args.without)
    else:
        exact_hits(graphs, args.without)


if __name__ == "__main__":
    main()
