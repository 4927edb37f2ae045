"""Scores for predicates in the user's words, from those that a head was trained on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sgg.io.hub import STARTER_TEXT_MODEL
from sgg.models.features.words import encode_names
from sgg.query.predicates import SAME, SYNONYM, Stems, implied_wordings, stems, synonyms

_RUNNER_UP = 0.5  # the share for a wording whose predicate has a closer one


class PredicateMap(nn.Module):
    """A linear map from the probabilities of `trained` predicates to those of `wanted` ones.

    Each trained predicate gives its probability to the closest wanted one that it implies: the
    same words, a synonym, or its preposition alone ("sitting on" implies "on"). A wanted predicate
    with none of these stands for the nearest wording under a text model, and scores less the
    further that is.

    Attributes:
        by_meaning: the nearest trained predicate of each wanted one that is not a form of any.
    """

    weights: Tensor

    def __init__(self, trained: Sequence[str], wanted: Sequence[str]) -> None:
        super().__init__()
        closeness_of = _closeness_to(trained)
        closeness, trust = torch.stack([*map(closeness_of, wanted)], 1), torch.ones(len(wanted))
        if unknown := (closeness.amax(0) == 0).nonzero()[:, 0].tolist():
            known = sorted({wording for name in trained for wording in synonyms(name)})
            cosines, nearest = (_embed([wanted[u] for u in unknown]) @ _embed(known).t()).max(1)
            trust[unknown] = cosines.clamp(0.1, 1).square()
            for u, row in zip(unknown, nearest.tolist(), strict=True):
                closeness[:, u] = closeness_of(known[row]).clamp(max=SYNONYM) * trust[u]
        best, sources = closeness.max(0)
        self.by_meaning = {
            name: trained[source]
            for name, close, source in zip(wanted, best.tolist(), sources.tolist(), strict=True)
            if close < SAME
        }

        is_closest = closeness.argmax(1, keepdim=True) == torch.arange(len(wanted))
        is_source = closeness == best
        shares = torch.where(is_closest, 1.0, _RUNNER_UP * is_source) * (closeness > 0) * trust
        self.register_buffer("weights", shares, persistent=False)

    def forward(self, probabilities: Tensor) -> Tensor:
        """Map (M, 1 + trained) to (M, 1 + wanted). Column 0 is "none of them"."""
        with torch.autocast(probabilities.device.type, enabled=False):
            mapped = probabilities[:, 1:] @ self.weights
        return torch.cat([(1 - mapped.sum(1, keepdim=True)).clamp(min=0), mapped.clamp(max=1)], 1)


def known_wordings(trained: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Return the trained predicate of each wanted one that is a form or a synonym of any."""
    closeness = map(_closeness_to(trained), wanted)
    pairs = zip(wanted, closeness, strict=True)
    return {name: trained[int(close.argmax())] for name, close in pairs if close.any()}


def _closeness_to(trained: Sequence[str]) -> Callable[[str], Tensor]:
    """Return the function that gives a wording's closeness to each of `trained`."""
    implied = [_by_stems(implied_wordings(name)) for name in trained]

    def closeness_of(wording: str) -> Tensor:
        close = torch.tensor([each.get(stems(wording), 0.0) for each in implied])
        # "covering" and "covered" have one stem, and the very word must win.
        return close + torch.tensor([wording.casefold() == name for name in trained])

    return closeness_of


def _by_stems(wordings: dict[str, float]) -> dict[Stems, float]:
    return {stems(w): close for w, close in sorted(wordings.items(), key=lambda item: item[1])}


def _embed(predicates: Sequence[str]) -> Tensor:
    return encode_names(STARTER_TEXT_MODEL, [name.replace("_", " ") for name in predicates])
