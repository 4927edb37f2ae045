"""Make the calibration that the fast setting of `open-vocab` needs, from any photos.

It needs no labels. The first photos give the ranges of the 8-bit layers. Then a scorer for each
stage learns which tokens end as the full model's detections.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import sgg
from sgg.data.transforms import rgb_bytes
from sgg.io.images import open_photo
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.detectors.owl_vit import OwlViT, Tokens
from sgg.models.detectors.owl_vit_fast import (
    FILE_NAME,
    Calibration,
    Stage,
    TokenScorer,
    int8_layers,
)
from sgg.models.detectors.owl_vit_towers import ImageTower
from sgg.models.optimize import optimize_for_cpu
from sgg.structures.errors import ConfigError

# For each stage: the share of the layers before it, and the shares of the patches that stay as
# candidates and as merged tokens.
SCHEDULE = ((5 / 12, 4 / 9, 2 / 9), (7 / 12, 1 / 3, 1 / 6), (9 / 12, 2 / 9, 1 / 9))
RANGE_PHOTOS = 32
HIDDEN, EPOCHS, PHOTOS_PER_STEP = 128, 5, 2
LEARNING_RATE, WEIGHT_DECAY = 3e-3, 1.0
FLATTENING = 0.7  # the power of a token's worth in the loss, so that weak detections count too


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", nargs="+", type=Path, metavar="PHOTO", help="a few hundred everyday photos")
    add("--model", default="open-vocab", help="a model with the OWL-ViT to calibrate")
    add("--out", type=Path, required=True, metavar="FILE", help=f"{FILE_NAME} in OWL-ViT's folder")
    args = parser.parse_args()
    detector = getattr(sgg.load(args.model, device="cpu").pipeline, "model", None)
    if not isinstance(detector := getattr(detector, "detector", None), OpenVocabDetector):
        raise ConfigError(f"{args.model}: runs no OWL-ViT in torch. Name a model like open-vocab.")
    calibrate(detector, args.photos).write(args.out)
    print(f"{args.out}: {args.out.stat().st_size / 1e6:.1f} MB")


def calibrate(detector: OpenVocabDetector, photos: Sequence[Path]) -> Calibration:
    torch.manual_seed(0)
    photos = [photos[index] for index in torch.randperm(len(photos)).tolist()]
    digest, owl_vit = detector.run_identity(), detector.owl_vit
    tower = owl_vit.network
    assert isinstance(tower, ImageTower)
    stages = stages_of(len(tower.layers), len(tower.box_prior))
    smoothing = fit_smoothing(owl_vit, tower, photos[:RANGE_PHOTOS])

    # The scorers will see the tokens of the 8-bit layers, which are also quicker to get.
    owl_vit.use_calibration(Calibration(digest, (), {}, smoothing), low_precision=True)
    inputs, worth = defaultdict[int, list[Tensor]](list), []

    def record(number: int, _: nn.Module, given: tuple[Tensor]) -> None:
        inputs[number].append(F.layer_norm(given[0][1:], given[0].shape[1:]).half())

    for stage in stages:
        layer = owl_vit.network.get_submodule(f"tower.layers.{stage.layer}")
        layer.register_forward_pre_hook(partial(record, stage.layer))
    for photo in tqdm(photos, "Detecting", disable=None):
        worth.append(token_worth(detector, tokens_of(owl_vit, photo)))
    kinds = torch.stack(worth)
    targets = F.normalize((kinds / kinds.mean((0, 2), keepdim=True)).sum(1) ** FLATTENING, 1)
    scorers = {n: fit_scorer(torch.stack(inputs.pop(n)), targets) for n in sorted(inputs)}
    return Calibration(digest, stages, scorers, smoothing)


def stages_of(layers: int, patches: int) -> tuple[Stage, ...]:
    stages = (
        Stage(min(round(depth * layers), layers - 1), round(kept * patches), round(rest * patches))
        for depth, kept, rest in SCHEDULE
    )
    return tuple({stage.layer: stage for stage in stages}.values())  # a shallow network has fewer


def tokens_of(owl_vit: OwlViT, photo: Path) -> Tokens:
    return Tokens.of_map(owl_vit.feature_map(rgb_bytes(open_photo(photo)).permute(2, 0, 1) / 255))


def fit_smoothing(owl_vit: OwlViT, tower: ImageTower, photos: Sequence[Path]) -> dict[str, Tensor]:
    """Return each layer's mean input, and gains that even out the spread of inputs and weights."""
    layers, moments = dict(int8_layers(tower)), defaultdict[str, list[Tensor]](list)

    def record(name: str, _: nn.Module, given: tuple[Tensor]) -> None:
        moments[name].append(torch.stack([given[0].mean(0), given[0].square().mean(0)]))

    for name, layer in layers.items():
        layer.register_forward_pre_hook(partial(record, name))
    for photo in tqdm(photos, "Measuring ranges", disable=None):
        tokens_of(owl_vit, photo)
    smoothing = {}
    for name, layer in layers.items():
        mean, square = torch.stack(moments[name]).mean(0)
        spread, reach = (square - mean**2).clamp(min=1e-12).sqrt(), layer.weight.norm(dim=0)
        # A channel that is idle on these photos may not be on others.
        gain = ((reach + 0.01 * reach.mean()) / (spread + 0.1 * spread.mean())).sqrt()
        smoothing[name] = torch.stack([mean, gain / gain.median()]).half()
    return smoothing


@torch.no_grad()
def token_worth(detector: OpenVocabDetector, tokens: Tokens) -> Tensor:
    """Return (2, T): each token's rescored probability, and OWL-ViT's own for any stored name.

    The second keeps the scorers from favouring the labels that are common in the training data.
    """
    ids = detector.setup.vocabulary.object_ids
    usual, every = (
        detector.names.of(torch.tensor([ids[label] for label in labels]))
        for labels in (detector.labels, detector.names.trained)
    )
    found = detector.rescorer(tokens, usual)
    rows = (found.tokens.embeddings @ tokens.embeddings.t()).argmax(1)
    rescored = torch.zeros(len(tokens.boxes)).scatter(0, rows, found.logits.amax(1).sigmoid())
    return torch.stack([rescored, tokens.logits(every.queries).amax(1).sigmoid()])


def fit_scorer(tokens: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return a scorer's weights, given (B, T, C) normalised tokens and (B, T) shares of worth."""
    spread, mean = torch.std_mean(tokens[:RANGE_PHOTOS].float(), (0, 1))
    spread = spread.clamp(min=1e-3)
    scorer = TokenScorer(tokens.shape[2], HIDDEN)
    optimize_for_cpu(scorer, frozen=[])
    batches = [
        rows for _ in range(EPOCHS) for rows in torch.randperm(len(tokens)).split(PHOTOS_PER_STEP)
    ]
    optimizer = torch.optim.AdamW(scorer.parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, len(batches))
    for rows in tqdm(batches, "Fitting a scorer", disable=None):
        hidden = F.gelu(scorer.hidden((tokens[rows].float() - mean) / spread))
        optimizer.zero_grad()
        F.cross_entropy(scorer.score(hidden)[..., 0], targets[rows]).backward()
        optimizer.step()
        schedule.step()
    weights = scorer.state_dict()
    weights["hidden.weight"] /= spread  # so that the scorer needs no standardised input
    weights["hidden.bias"] -= weights["hidden.weight"] @ mean
    return {name: each.half() for name, each in weights.items()}


if __name__ == "__main__":
    try:
        main()
    except sgg.SggError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
