"""The contract of a detector, checked under a small MOTIFS on synthetic images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sgg.config.build.model import build_model
from sgg.config.load import check_settings, make_config, read_shipped_config
from sgg.config.schema import HEAD
from sgg.models.base import Model
from sgg.models.detectors.base import DETECTORS, Detector
from sgg.structures.batch import Batch, Origin
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary
from sgg.testing.harness import PROTOCOLS, TINY, random_batch, require

_NAMES = Vocabulary(("man", "horse", "hat", "cup", "tree"), ("on", "near", "holding"))
_WIDTH, _HEIGHT = _SIZE = (96, 64)
# RELABEL lets it find objects of any class.
_MOTIFS = {f"{HEAD}.PREDICTOR": "MotifPredictor", "MODEL.DETECTOR.RELABEL": True}
_NO_MAPS = PROTOCOLS["sgdet"] | {
    f"{HEAD}.PREDICTOR": "FrequencyPredictor",
    "MODEL.DETECTOR.RELABEL": False,
}


def check_detector(
    name: str,
    options: Mapping[str, Any] | None = None,
    *,
    labels: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Check that a registered detector keeps the contract of `Detector`.

    The detector runs on random images, alone and under a small relation head. The check covers:

    - feature maps that match `strides` and `channels`, and do not change in training mode;
    - well-formed objects inside the image in each protocol, with given boxes returned unchanged;
    - results that depend neither on the rest of the batch nor on annotations that the protocol
      hides, and that are the same after reloading the `state_dict`;
    - finite losses and scores of the head under autocast.

    Args:
        name: the detector's registered name.
        options: values for the fields of its `Options`.
        labels: class names to add to the test model's vocabulary, such as those it detects.
        settings: config overrides, by dotted key.

    Raises:
        AssertionError: if the detector breaks the contract. The message says how.
        SggError: if the name, an option or a setting is wrong.
    """
    chosen = {f"MODEL.DETECTOR.OPTIONS.{key}": value for key, value in (options or {}).items()}
    given = check_settings({"MODEL.DETECTOR.NAME": name, **chosen, **(settings or {})}, "settings")

    vocabulary = Vocabulary(tuple(labels), ()).union(_NAMES)
    base = read_shipped_config("scenes_small.yaml") | TINY | PROTOCOLS["predcls"]

    def build(seed: int, *layers: Mapping[str, Any]) -> Model:
        torch.manual_seed(seed)
        return build_model(make_config(base, _MOTIFS, given, *layers), vocabulary).eval()

    with torch.random.fork_rng(devices=[]):
        layers = [] if DETECTORS[name].feature_maps is not Detector.feature_maps else [_NO_MAPS]
        if layers and build(0, *layers).detector.channels:  # its `detect` gives the maps
            layers = []
        detector, twin = (build(seed, *layers).detector for seed in (0, 1))
        twin.load_state_dict(detector.state_dict())
        with torch.no_grad():
            _check_maps(detector)
            for protocol in Protocol:
                if protocol.gives_boxes or detector.finds_objects:
                    _check_objects(detector, protocol)
                    _check_repeatable(detector, twin, protocol)
        _check_under_a_head(build(0, *layers, PROTOCOLS["sgdet"] if detector.finds_objects else {}))


def _check_maps(detector: Detector) -> None:
    strides, batch = detector.strides, _batch(2, 3)
    require(
        all(stride == strides[0] * 2**level for level, stride in enumerate(strides)),
        "Each of `strides` must be twice the one before.",
    )
    _, maps = detector.detect(batch, Protocol.PREDCLS)
    require(len(maps) == len(strides), "`feature_maps` must return a map for each of `strides`.")
    for level, stride in zip(maps, strides, strict=True):
        cells = torch.tensor([_HEIGHT, _WIDTH]) / stride
        require(
            level.shape[:2] == (2, detector.channels)
            and ((torch.tensor(level.shape[2:]) - cells).abs() <= 1).all(),
            f"At stride {stride}, `feature_maps` must give (B, channels, H / {stride}, "
            f"W / {stride}), but gave {tuple(level.shape)} for 2 images of {_WIDTH} x {_HEIGHT}.",
        )
        require(level.isfinite().all(), "`feature_maps` must be finite.")
    before = {name: tensor.clone() for name, tensor in detector.state_dict().items()}
    _, in_training = detector.train().detect(batch, Protocol.PREDCLS)
    require(
        _close(maps, in_training) and _close([*before.values()], [*detector.state_dict().values()]),
        "A frozen detector must give the same maps in training, and must not change.",
    )


def _check_objects(detector: Detector, protocol: Protocol) -> None:
    batch, classes = _batch(0, 1, 5), detector.setup.vocabulary.num_classes
    for training in (False, True):
        objects, _ = detector.train(training).detect(batch, protocol)
        count, boxes = len(objects.boxes), objects.boxes
        require(
            len(objects.counts) == 3 and sum(objects.counts) == count,
            "`counts` must hold each image's number of boxes.",
        )
        require(
            (objects.labels is None) != (objects.logits is None),
            "Objects must have either `labels` or `logits`.",
        )
        require(
            objects.logits is None or objects.logits.shape == (count, classes),
            "`logits` must have a column for each class of the vocabulary, background first.",
        )
        require(
            objects.embeddings is None or objects.embeddings.shape[:-1] == (count,),
            "`embeddings` must have a row for each object.",
        )
        require((objects.targets is not None) == training, "`targets` are for training, only.")
        require(
            ((boxes >= 0) & (boxes < boxes.new_tensor(_SIZE * 2))).all(),
            "Boxes must lie in the resized image.",
        )
        require(
            not protocol.gives_boxes
            or torch.equal(boxes, torch.cat([truth.boxes for truth in batch.annotations])),
            "Given boxes must come back unchanged and in order.",
        )


def _check_repeatable(detector: Detector, reloaded: Detector, protocol: Protocol) -> None:
    def last_photo(of: Detector, batch: Batch) -> list[Tensor]:
        objects, maps = of.eval().detect(batch, protocol)
        own, compared = objects.of_image(-1).tensors(), "boxes labels scores logits embeddings"
        return [own[name] for name in compared.split() if name in own] + [each[-1] for each in maps]

    batch = _batch(4)
    expected, truth = last_photo(detector, batch), batch.annotations[0]
    require(
        _close(last_photo(reloaded, batch), expected),
        "What a detector depends on must be in its options or its state_dict. It gave another "
        "result when it was built again and loaded.",
    )
    require(
        _close(last_photo(detector, _batch(2, 4)), expected),
        "An image's result must not depend on the other images of its batch.",
    )
    hidden = replace(truth, labels=truth.labels % 3 + 1, relations=truth.relations[:0])
    hidden = hidden if protocol.gives_boxes else replace(hidden, boxes=truth.boxes / 2)
    require(
        protocol.gives_labels
        or _close(last_photo(detector, replace(batch, annotations=(hidden,))), expected),
        f"In {protocol}, the result must not depend on annotations that are not given.",
    )


def _check_under_a_head(model: Model) -> None:
    with torch.autocast("cpu", torch.bfloat16):
        losses = model.train()(_batch(0, 4))
        with torch.no_grad():
            predictions = model.eval().predict(_batch(0, 4))
    require(
        all(loss.isfinite() for loss in losses.values())
        and all(prediction.is_finite() for prediction in predictions),
        "A relation head's losses and scores on this detector must be finite under autocast.",
    )


def _close(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=1e-3, atol=1e-3)
        for a, b in zip(first, second, strict=True)
    )


def _batch(*counts: int) -> Batch:
    """Return a batch in which an image and its boxes depend on their number alone."""
    alone = [random_batch([count], seed=count, size=_SIZE) for count in counts]
    return Batch(
        torch.cat([batch.pixels for batch in alone if batch.pixels is not None]),
        (_SIZE,) * len(counts),
        tuple(batch.annotations[0] for batch in alone),
        counts,
        tuple(Origin(str(count), _SIZE) for count in counts),
        photos=tuple(batch.photos[0] for batch in alone),
    )
