"""The word lists and rules of queries, as the gallery page's scripts read them.

The scripts in sgg/visualize/web are a JavaScript port of this package, and hold no word list.
"""

from collections.abc import Sequence
from typing import Any

from sgg.query import parser, tagger, words
from sgg.query.words import english, listed

_AS_THEY_ARE = "token opening rules plurals endings adjective_ending participle_ending"
_MAPS = "irregular_nouns irregular_verbs inverses counts pronouns"
_LISTS = "intransitives colours noun_verbs containers accessories"


def page_grammar(
    labels: Sequence[str], predicates: Sequence[str], attributes: Sequence[str]
) -> dict[str, Any]:
    """Return, as JSON values, everything needed to parse a query on graphs with these names."""
    own = tagger.Tagger(labels, predicates, attributes)
    sets = {name: listed(name) for name in _LISTS.split()} | {
        "plain_adjectives": listed("adjectives"),
        "common_verbs": listed("verbs", "noun_verbs"),
        "all_verbs": listed("verbs", "noun_verbs", "rare_verbs"),
        "prepositions": words.prepositions(),
        "fillers": words._fillers(),
        "labels": own._labels,
        "nouns": own._nouns,
        "adjectives": own._adjectives,
        "predicates": own._predicates,
        "verbs": own._verbs,
        "own_verbs": own._own_verbs,
    }
    maps = {name: english()[name] for name in _MAPS.split()} | {
        "closed": dict(sorted(tagger._closed_classes().items())),
        "same_predicates": words._same("same_predicates"),
        "same_labels": words._same_labels(),
        "same_attributes": words._same_attributes(),
        "kinds": words._kinds(),
    }
    return {name: english()[name] for name in _AS_THEY_ARE.split()} | {
        "sets": {name: sorted(members) for name, members in sets.items()},
        "maps": maps,
        "names": {"labels": labels, "predicates": predicates, "attributes": attributes},
        "longest": own._longest,
        "chunk": parser._CHUNK.pattern.replace("(?P<", "(?<"),
        "example": parser.EXAMPLE,
        "max_words": parser.MAX_WORDS,
    }
