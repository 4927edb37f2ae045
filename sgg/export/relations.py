"""The tensor-only path from one image's objects to its ranked triplets.

It runs the model's own layers, as `RelationModel.predict_relations` does. Runtimes refuse empty
inputs to many operators, so a placeholder stands in where there is no object or no pair.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sgg.export.tracing import loop, many, rows_where
from sgg.models.outputs import Objects, Prediction, best_foreground
from sgg.models.relation.head import Feature, Pairs, PairScores
from sgg.models.relation.model import EncodedBatch, RelationModel
from sgg.models.relation.nms import alike_objects, ranked_by_choices
from sgg.structures.protocol import Protocol


def never_empty(count: int, filler: int) -> Callable[[Tensor], Tensor]:
    """Return a function that gives a tensor of `count` rows back, or one row if it has none."""
    rows = torch.arange(count + 1)
    kept = rows_where((rows < count) | (rows == 0))
    return lambda each: torch.cat([each, each.new_full((1, *each.shape[1:]), filler)])[kept]


def relate(
    model: RelationModel,
    objects: Objects,
    maps: list[Tensor],
    protocol: Protocol,
    min_object_score: Tensor | None,
) -> tuple[Prediction, Tensor | None]:
    """Return the prediction for at least one object, and the objects' appearance, if any.

    Only the pairs of objects with `min_object_score` are ranked.
    """
    encoded = model.encode(objects, maps, protocol)
    encoding, pairs = encoded.encoding, many(model.candidates(encoded, slice(None)))
    together, logits = None, encoding.object_logits
    if model.head.pairs_interact:
        together = _score_together(model, encoded, pairs)
        logits = logits if together.object_logits is None else together.object_logits
    found = model.final_objects(objects, logits)

    rows = torch.arange(pairs.shape[0])
    if min_object_score is not None:
        is_shown = found.scores >= min_object_score
        rows = rows_where(is_shown[pairs[:, 0]] & is_shown[pairs[:, 1]])
        pairs = pairs[rows]
    if together is not None:
        every = never_empty(together.logits.shape[0], 0)(together.logits)
        probabilities = model.probabilities(PairScores(every))[rows]
    else:

        def score(chunk: Pairs) -> list[Tensor]:
            return [model.probabilities(model.head(objects, encoding, chunk))]

        widths = [model.vocabulary.num_predicates]
        (probabilities,) = _in_chunks(model, encoded, pairs, score, widths)

    attributes = objects.attributes
    if encoding.attribute_logits is not None:
        attributes = encoding.attribute_logits.sigmoid()
    ranked = _rank(model, found, pairs, probabilities, protocol, logits)
    looks = encoding.features if objects.embeddings is None and maps else objects.embeddings
    return replace(ranked, attributes=attributes), looks


def _in_chunks(
    model: RelationModel,
    encoded: EncodedBatch,
    pairs: Tensor,
    function: Callable[[Pairs], Sequence[Tensor]],
    widths: Sequence[int],
) -> list[Tensor]:
    """Return `function`'s (M, width) results for pairs that hold the reverse of each.

    The features of all pairs at once would take gigabytes, so a loop takes a chunk at a time.
    """
    count, (subjects, targets) = encoded.objects.boxes.shape[0], pairs.unbind(1)
    forward = pairs[rows_where(subjects <= targets)]
    both_ways = torch.stack([forward, forward.flip(1)], 1)
    size, positions = (model.rules.pairs_per_chunk + 1) // 2, torch.arange(forward.shape[0])

    def step(index: Tensor, *tables: Tensor) -> list[Tensor]:
        own = rows_where(positions // size == index)
        chunk = both_ways[own].flatten(0, 1)
        results = function(model.pair_features(encoded, chunk, mirrored=True))
        slots = chunk[:, 0] * count + chunk[:, 1]
        return [t.index_put((slots,), new) for t, new in zip(tables, results, strict=True)]

    empty = [torch.zeros(count * count, width) for width in widths]
    tables = loop(step, empty, (forward.shape[0] + size - 1) // size)
    return [table[subjects * count + targets] for table in tables]


def _score_together(model: RelationModel, encoded: EncodedBatch, pairs: Tensor) -> PairScores:
    """Return the scores from one call of the head. A lone object is paired with itself."""
    objects, needs = encoded.objects, model.head.needs(training=False)
    is_lone = torch.arange(objects.boxes.shape[0]).amax(0, keepdim=True) == 0
    pairs = torch.cat([pairs, pairs.new_zeros(1, 2)])
    pairs = pairs[rows_where(torch.cat([pairs[:-1, 0] >= 0, is_lone]))]
    names = [each.name.lower() for each in needs & (Feature.UNION | Feature.LAYOUT) if each.name]

    def features(chunk: Pairs) -> list[Tensor]:
        return [getattr(chunk, name) for name in names]

    widths = [model.head.setup.feature_dim] * len(names)
    columns = _in_chunks(model, encoded, pairs, features, widths) if names else []
    given = Pairs(pairs, **dict(zip(names, columns, strict=True)))  # type: ignore[arg-type]
    return model.head(objects, encoded.encoding, given)


def _rank(
    model: RelationModel,
    found: Prediction,
    pairs: Tensor,
    probabilities: Tensor,
    protocol: Protocol,
    logits: Tensor | None,
) -> Prediction:
    own_scores = model.ranking_scores(protocol, logits)
    if own_scores is None:
        ranked = found.with_pairs(pairs, probabilities)
    else:
        ranked = replace(found, scores=own_scores).with_pairs(pairs, probabilities)
        ranked = replace(ranked, scores=found.scores, choices=best_foreground(ranked.probabilities))
    if threshold := model.rules.nms_threshold:
        choices = _choose(ranked.probabilities, ranked.pairs, alike_objects(ranked, threshold))
        ranked = ranked_by_choices(ranked, choices, protocol)
    return ranked


def _choose(probabilities: Tensor, pairs: Tensor, alike: Tensor) -> Tensor:
    """Return each pair's predicate under relation NMS, or 0. The surest pair chooses first."""
    predicates = torch.arange(probabilities.shape[1])
    left = probabilities * (predicates > 0)
    has_twin = alike.long().sum(1) > 1
    contested = rows_where(has_twin[pairs[:, 0]] | has_twin[pairs[:, 1]])
    subjects, targets = pairs[contested].unbind(1)
    rows = torch.arange(contested.shape[0])

    def step(_: Tensor, left: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        row = left.amax(1).argmax(0, keepdim=True)
        best, is_own = left[row].argmax(1), rows == row
        is_rival = alike[subjects[row], subjects] & alike[targets[row], targets]
        # A pair that has chosen holds -1, and must not come back as 0.
        left = torch.where(is_rival[:, None] & (predicates == best), left.clamp(max=0), left)
        return left.masked_fill(is_own[:, None], -1), torch.where(is_own, best, choices)

    _, choices = loop(step, (left[contested], torch.zeros_like(rows)), contested.shape[0])
    return left.argmax(1).scatter(0, contested, choices)
