"""`--verify`: a frozen SigLIP (Zhai et al., 2023) looks at the pairs whose verb is in doubt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sgg.io.hub import VERIFIER, hub_errors
from sgg.models.optimize import optimize_for_cpu
from sgg.models.pretrained import pretrained_source, quiet_transformers
from sgg.query.predicates import is_verb
from sgg.structures.boxes import scale_boxes
from sgg.structures.graph import SceneGraph, names

PAIRS = 1000  # the best of a photo, among which the doubtful ones are looked for
_VERBS = 4  # of a pair that are compared
_LEAST_SHARE = 0.03  # of the best verb's probability, for another to be compared with it
_WEIGHT = 0.6  # of SigLIP's logit, beside the head's log probability
_MARGIN = 0.1  # of the crop around both boxes, in its sides
_SENTENCES = 20_000  # whose embeddings are remembered


class Verifier:
    """Shares out a pair's probability among its likeliest verbs again, by the photo.

    The relation head knows only what is usual for two labels and boxes. SigLIP compares the crop
    around both with a sentence for each verb, such as "a man riding a horse".
    """

    def __init__(self, device: torch.device, budget: int) -> None:
        from transformers import AutoModel, PreTrainedTokenizerFast

        self.budget, self._device = budget, device
        source = pretrained_source(VERIFIER)
        with hub_errors(VERIFIER), quiet_transformers():
            # SigLIP's own tokenizer class gives the same tokens, but needs SentencePiece.
            self._tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
            network = AutoModel.from_pretrained(source, trust_remote_code=False, dtype="float32")
        optimize_for_cpu(network)
        self._network = network.to(device).eval().requires_grad_(False)
        self._embed_sentence = lru_cache(_SENTENCES)(self._sentence_embedding)

    def __call__(
        self,
        graph: SceneGraph,
        rows: NDArray[np.int64],
        probabilities: NDArray[np.float32],
        predicates: Sequence[str],
        photo: Image.Image,
    ) -> SceneGraph:
        """Return `graph` with new predicates and scores for at most `budget` of its relations.

        Args:
            graph: has one predicate a pair.
            rows: (M,) the relations that may be looked at.
            probabilities: (M, K) of each of `predicates`, for those relations.
            predicates: the K names.
            photo: the upright photo.
        """
        of_verbs = probabilities * np.array([*map(is_verb, predicates)])
        verbs = np.argsort(-of_verbs, 1, kind="stable")[:, :_VERBS]
        if verbs.shape[1] < 2:
            return graph
        priors = np.take_along_axis(of_verbs, verbs, 1)
        priors = priors * (priors >= _LEAST_SHARE * priors[:, :1])
        scores = np.ones(len(graph.boxes)) if graph.object_scores is None else graph.object_scores
        # What the runners-up could gain; nothing, where all verbs together lose to a preposition.
        can_win = priors.sum(1) >= probabilities.max(1)
        doubt = priors[:, 1:].sum(1) * scores[graph.pairs[rows]].prod(1) * can_win

        assert graph.relation_scores is not None
        chosen, chosen_scores = graph.predicates.copy(), graph.relation_scores.copy()
        for at in np.argsort(-doubt, kind="stable")[: min(self.budget, np.count_nonzero(doubt))]:
            compared, pair = verbs[at][priors[at] > 0], graph.pairs[rows[at]]
            logits = self.logits(graph, pair, [predicates[k] for k in compared], photo)
            updated = probabilities[at].copy()
            posterior = updated[compared] * np.exp(_WEIGHT * (logits - logits.max()))
            updated[compared] = posterior / posterior.sum() * updated[compared].sum()
            chosen[rows[at]], chosen_scores[rows[at]] = predicates[updated.argmax()], updated.max()
        ranked = replace(graph, predicates=names(chosen), relation_scores=chosen_scores.clip(0, 1))
        return replace(ranked, ranks=None)

    @torch.no_grad()
    def logits(
        self, graph: SceneGraph, pair: NDArray[np.int64], verbs: Sequence[str], photo: Image.Image
    ) -> NDArray[np.float32]:
        """Return SigLIP's logit for each verb between the `pair` of objects."""
        assert graph.width and graph.height
        boxes = scale_boxes(graph.boxes[pair], (graph.width, graph.height), photo.size)
        low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0) + 1
        margin, size = _MARGIN * (high - low), np.array(photo.size)
        low = np.clip(low - margin, 0, size - 1)
        corners = [*low.tolist(), *np.clip(high + margin, low + 1, size).tolist()]
        side = self._network.config.vision_config.image_size
        crop = photo.resize((side, side), Image.Resampling.BICUBIC, tuple(corners))
        pixels = torch.from_numpy(np.asarray(crop, np.float32) / 127.5 - 1).permute(2, 0, 1)
        seen = self._network.vision_model(pixel_values=pixels[None].to(self._device)).pooler_output
        subject, target = graph.labels[pair]
        sentences = [f"a {subject} {verb} a {target}".replace("_", " ").lower() for verb in verbs]
        cosines = torch.cat([*map(self._embed_sentence, sentences)]) @ F.normalize(seen)[0]
        return (cosines * self._network.logit_scale.exp()).cpu().numpy()

    def _sentence_embedding(self, sentence: str) -> Tensor:
        # SigLIP was trained on texts that were padded to this length, and reads the last token.
        length = self._network.config.text_config.max_position_embeddings
        tokens = self._tokenizer(
            sentence, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        ids = tokens["input_ids"].to(self._device)
        return F.normalize(self._network.text_model(input_ids=ids).pooler_output)
