"""How well the parser of queries reads FACTUAL's captions: F1 against their graphs.

    python -m benchmarks.parsing factual.jsonl.gz

A line of the file has `id`, `caption` and `graph`. The parser was developed on the images whose
id is not divisible by 5, and is measured on the others.
"""

import argparse
import gzip
import json
import re
from collections import Counter

from tabulate import tabulate

from sgg.query.parser import Query, parse
from sgg.query.words import base_verb, singular

KINDS = {1: "Objects", 2: "Attributes", 3: "Triplets"}


def base_forms(fact: tuple[str, ...]) -> tuple[str, ...]:
    """Reduce the words of (object,), (object, attribute) or a triplet. No synonym is applied."""
    if len(fact) == 1:
        return (singular(fact[0]),)
    first, *rest = fact[1].split()
    return singular(fact[0]), " ".join([base_verb(first), *rest]), *map(singular, fact[2:])


def with_objects(facts: list[tuple[str, ...]]) -> set[tuple[str, ...]]:
    objects = [(name,) for fact in facts for name in fact[::2]]
    return set(map(base_forms, facts + objects))


def true_facts(graph: str) -> set[tuple[str, ...]]:
    facts = []
    for text in re.findall(r"\(([^()]*)\)", graph):
        fact = tuple(filter(None, map(str.strip, text.split(","))))
        if len(fact) > 2:
            fact = fact[::2] if fact[1:-1] == ("is",) else (fact[0], " ".join(fact[1:-1]), fact[-1])
        facts += [fact] if fact else []
    return with_objects(facts)


def parsed_facts(query: Query) -> set[tuple[str, ...]]:
    labels = [each.label for each in query.objects]
    facts = [(labels[s], predicate, labels[o]) for s, predicate, o in query.relations]
    for each in query.objects:
        counts = [str(each.count)] if each.count > 1 else []
        facts += [(each.label,), *((each.label, name) for name in each.attributes + counts)]
    return with_objects(facts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions")
    parser.add_argument("--development", action="store_true", help="measure on the other images")
    args = parser.parse_args()
    right, parsed, true, captions = Counter(), Counter(), Counter(), 0
    with gzip.open(args.captions, "rt", encoding="utf-8") as lines:
        for record in map(json.loads, lines):
            if (int(record["id"]) % 5 != 0) == args.development:
                ours = parsed_facts(parse(record["caption"], strict=False))
                theirs = true_facts(record["graph"])
                for counts, facts in ((right, ours & theirs), (parsed, ours), (true, theirs)):
                    counts.update(KINDS[len(fact)] for fact in facts)
                    counts["All"] += len(facts)
                captions += 1
    rows = [
        (k, right[k] / parsed[k], right[k] / true[k], 2 * right[k] / (parsed[k] + true[k]))
        for k in (*KINDS.values(), "All")
    ]
    print(tabulate(rows, (f"{captions:,} captions", "Precision", "Recall", "F1"), floatfmt=".3f"))


if __name__ == "__main__":
    main()
