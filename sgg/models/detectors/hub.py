"""Frozen object detectors and backbones from the Hugging Face hub."""

import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sgg.formats.given_objects import with_objects
from sgg.io.hashing import bytes_digest
from sgg.models.backbones.hub import HubBackbone
from sgg.models.detectors.base import DETECTORS, Detector, DetectorSetup
from sgg.models.detectors.owl_vit import require_short_names
from sgg.models.optimize import optimize_hub_detector
from sgg.models.pretrained import (
    HubWeights,
    load_pretrained,
    load_trained_detector,
    quiet_transformers,
)
from sgg.ops.nms import batched_nms
from sgg.runtime.devices import using_device
from sgg.structures.batch import Batch, Size
from sgg.structures.boxes import clip, scale_boxes
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

LONGEST_SIDE = 2048  # a processor makes float copies of an image before it shrinks them
LONGEST_SHAPE = 16  # a thinner strip would be resized to nothing, so it is stretched
NO_CLASS = "N/A"  # pads COCO's 80 classes to its 91 ids
# The default thresholds, by `model_type`. Scores mean different things in each family.
_MIN_SCORES = {
    "detr": 0.8,  # it gives even its second guesses at one object a score above a half
    "owlvit": 0.08,  # people who are plain to see score from here to 0.2
    # These are the defaults of their processors in `transformers`.
    "owlv2": 0.1,
    "grounding-dino": 0.25,
    "mm-grounding-dino": 0.25,
}

Found = tuple[Tensor, list[str], Tensor]  # boxes, labels, scores


def load_hub_detector(
    setup: DetectorSetup,
    device: torch.device,
    names: Sequence[str] = (),
    size: int | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    default_names: Sequence[str] = (),
    is_size_asked: bool = False,
) -> Detector:
    """Return the hub's detector `setup.name`, which sees images at the shorter side `size`.

    An open-vocabulary one looks for `names`, or else `default_names`. If the size `is_size_asked`
    for, and is no default, there is a warning when the limit on the longer side lowers it.
    """
    repo, config = setup.name, load_pretrained("AutoConfig", setup.name)
    import transformers

    if type(config) in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING:
        if not (names := names or default_names):
            raise ConfigError(
                f"{repo}: is an open-vocabulary detector, and needs names to look for. "
                'Give them, as in --names person horse "straw hat".'
            )
        return _OpenDetector(setup, names, size, dtype, is_size_asked).to(device)
    if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise ConfigError(f"{repo}: is a {config.model_type}, not an object detector. Name one.")
    if names:
        raise ConfigError(
            f"{repo}: has fixed classes, and takes no names. Leave them out, or name an "
            "open-vocabulary detector, such as google/owlv2-base-patch16-ensemble."
        )
    return _HubDetector(setup, names, size, dtype, is_size_asked).to(device)


class _HubDetector(Detector):
    default_min_score = 0.5
    _model_class, _processor_class = "AutoModelForObjectDetection", "AutoImageProcessor"

    def __init__(
        self,
        setup: DetectorSetup,
        names: Sequence[str],
        size: int | None,
        dtype: torch.dtype,
        is_size_asked: bool = False,
    ) -> None:
        super().__init__(setup, self.NoOptions())
        self._size = size
        self.processor = load_pretrained(self._processor_class, setup.name)
        model = load_trained_detector(self._model_class, setup.name)
        optimize_hub_detector(model, dtype)
        self.model = model.eval()
        fixed = (name for name in model.config.id2label.values() if name != NO_CLASS)
        self.labels = tuple(dict.fromkeys(names or fixed))
        usual = self.default_min_score
        self.default_min_score = _MIN_SCORES.get(model.config.model_type, usual)
        if not self.has_fixed_classes and self.default_min_score != usual:
            self.former_min_score = usual
        self._cap_to_report: int | None = None
        if size is not None:
            self._set_size(size, is_size_asked)

    def find(self, photo: Image.Image) -> Any:
        found = self.prepare_find(photo, SceneGraph.empty(""))()
        return found.boxes, found.labels, found.object_scores

    def prepare_find(self, photo: Image.Image, blank: SceneGraph) -> Callable[[], SceneGraph]:
        size = (blank.width or photo.width, blank.height or photo.height)
        photo = _within_bounds(photo)
        self._warn_if_capped(photo.size)
        return partial(self._run, self._inputs(photo), photo.size, size, blank)

    def _run(self, inputs: Any, shown: Size, size: Size, blank: SceneGraph) -> SceneGraph:
        with using_device(self.model.device):
            outputs = self.model(**inputs.to(self.model.device))
            boxes, labels, scores = self._decode(outputs, inputs, [shown[::-1]])
        corners = clip(scale_boxes(boxes.cpu().numpy(), shown, size), *size)
        real = np.array([label != NO_CLASS for label in labels], bool)
        kept = [label for label in labels if label != NO_CLASS]
        return with_objects(blank, corners[real], kept, scores.cpu().numpy()[real])

    def run_identity(self) -> str:
        weights = (tensor.detach().cpu().contiguous().numpy() for tensor in self.model.parameters())
        return bytes_digest(chain([repr((self.labels, self._size)).encode()], weights))

    def _inputs(self, photo: Image.Image) -> Any:
        return self.processor(images=photo, return_tensors="pt")

    def _decode(self, outputs: Any, inputs: Any, sizes: list[Size]) -> Found:
        decode = self.processor.post_process_object_detection
        (found,) = decode(outputs, threshold=0.0, target_sizes=sizes)
        classes = self.model.config.id2label
        return found["boxes"], [classes[i] for i in found["labels"].tolist()], found["scores"]

    def _set_size(self, size: int, is_asked: bool) -> None:
        resizing = getattr(self.processor, "image_processor", self.processor).size
        if not resizing.get("shortest_edge"):
            raise ConfigError(
                f"{self.setup.name}: takes images of one size only. Leave the size out."
            )
        if is_asked or size > resizing["shortest_edge"]:
            self._cap_to_report = resizing.get("longest_edge")
        resizing["shortest_edge"] = size

    def _warn_if_capped(self, photo: Size) -> None:
        cap, size = self._cap_to_report, self._size
        if cap and size and (seen := round(cap * min(photo) / max(photo))) < size:
            self._cap_to_report = None
            logger.warning(
                "%s: limits an image's longer side to %d pixels, so it sees some at a shorter side "
                "of %d, not the %d that was asked for. A larger size has no effect on them.",
                *(self.setup.name, cap, seen, size),
            )


class _OpenDetector(_HubDetector):
    default_min_score = 0.2
    has_fixed_classes = False
    _model_class, _processor_class = "AutoModelForZeroShotObjectDetection", "AutoProcessor"
    _tokenizing = threading.Lock()  # a tokenizer changes its own settings as it runs

    def __init__(self, setup: DetectorSetup, *arguments: Any) -> None:
        super().__init__(setup, *arguments)
        config, tokenizer = self.model.config, self.processor.tokenizer
        if self._reads_a_sentence:
            self._check_sentence(tokenizer, config.max_text_len)
        elif limit := getattr(config.get_text_config(), "max_position_embeddings", None):
            require_short_names({name: name for name in self.labels}, tokenizer, limit, setup.name)

    @property
    def _reads_a_sentence(self) -> bool:
        decode = self.processor.post_process_grounded_object_detection
        return "input_ids" in inspect.signature(decode).parameters

    def _check_sentence(self, tokenizer: Any, limit: int) -> None:
        """Refuse names that cannot be told apart in "a. b. c.", or that make it too long."""
        with quiet_transformers():
            names = tokenizer([n.lower() for n in self.labels], add_special_tokens=False)[
                "input_ids"
            ]
        for name, tokens in zip(self.labels, names, strict=True):
            if not tokens or tokenizer.convert_tokens_to_ids(".") in tokens:
                raise ConfigError(
                    f"{self.setup.name}: reads the names as one text, separated by full stops, so "
                    f"it cannot look for {name!r}. Write that in words, with no full stop."
                )
        if (count := 2 + sum(len(tokens) + 1 for tokens in names)) > limit:
            raise ConfigError(
                f"{self.setup.name}: reads the names as one text of at most {limit} tokens, and "
                f"these {len(names)} make {count}. Give fewer names, or shorter ones."
            )

    def _inputs(self, photo: Image.Image) -> Any:
        with self._tokenizing:
            return self.processor(images=photo, text=[list(self.labels)], return_tensors="pt")

    def _decode(self, outputs: Any, inputs: Any, sizes: list[Size]) -> Found:
        if self._reads_a_sentence:
            return self._decode_sentence(outputs, inputs["input_ids"][0], sizes[0])
        decode = self.processor.post_process_grounded_object_detection
        names = [list(self.labels)]
        (found,) = decode(outputs, threshold=0.0, target_sizes=sizes, text_labels=names)
        return found["boxes"], list(found["text_labels"]), found["scores"]

    def _decode_sentence(self, outputs: Any, tokens: Tensor, height_width: Size) -> Found:
        """Return the detections of Grounding DINO, which reads "a. b. c." and scores each token.

        Its own decoding joins the tokens that pass a threshold, which need not spell any name.
        """
        from transformers.image_transforms import center_to_corners_format

        stop = self.processor.tokenizer.convert_tokens_to_ids(".")
        runs = groupby(range(1, len(tokens) - 1), lambda position: int(tokens[position]) == stop)
        spans = [list(run) for is_stop, run in runs if not is_stop]
        by_name = torch.stack([outputs.logits[0][:, span].sigmoid().amax(1) for span in spans], 1)
        scores, best = by_name.max(1)
        shares = center_to_corners_format(outputs.pred_boxes[0])
        boxes = shares * shares.new_tensor(height_width[::-1] * 2)
        return boxes, [self.labels[i] for i in best.tolist()], scores


def _within_bounds(photo: Image.Image) -> Image.Image:
    longest = min(max(photo.size), LONGEST_SIDE)
    shrink, min_side = longest / max(photo.size), -(-longest // LONGEST_SHAPE)
    width, height = (max(round(side * shrink), min_side) for side in photo.size)
    return photo.resize((width, height), Image.Resampling.BILINEAR)


@DETECTORS.register("Hub")
class Hub(Detector):
    """A frozen backbone and detector from the hub. A checkpoint holds their hash, not weights."""

    sees_padding = False

    @dataclass(frozen=True)
    class Options:
        backbone: str = "facebook/dinov2-small"  # gives the features: a hub id or its folder
        channels: Annotated[int, msgspec.Meta(ge=2)] = 384  # wider features are projected to this
        detector: str = ""  # finds the objects of SGDet, as facebook/detr-resnet-50 does
        size: Annotated[int, msgspec.Meta(ge=32)] | None = None  # an image's shorter side for it
        names: tuple[str, ...] = ()  # for an open-vocabulary detector; by default the data's
        # Of boxes that overlap by more, whatever their classes, the best is kept.
        duplicate_iou: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.7

    def __init__(self, setup: DetectorSetup, options: Options) -> None:
        super().__init__(setup, options)
        self.backbone = None
        if options.backbone:
            self.backbone = HubBackbone(options.backbone, options.channels)
            self.channels, self.strides = self.backbone.channels, self.backbone.strides
        repo = options.detector if setup.precomputed is None else ""
        self.detector_weights = HubWeights(repo)
        self.finder: Detector | None = None
        if repo:
            known = setup.vocabulary.objects
            arguments = (setup.for_finder(repo), torch.device("cpu"), options.names, options.size)
            with torch.random.fork_rng(devices=[]):
                finder = load_hub_detector(*arguments, default_names=known)
            vars(self)["finder"] = finder  # as a submodule, it would enter the checkpoint
            self.labels, self.needs_photos = finder.labels, True

    @property
    def finds_objects(self) -> bool:
        return self.finder is not None

    @property
    def external_source(self) -> str | None:
        return self.options.detector if self.finds_objects else super().external_source

    def feature_maps(self, batch: Batch) -> list[Tensor]:
        if self.backbone is None:
            return []
        return [self.backbone(self.setup.pixel_format.rgb(batch))]

    def find(self, photo: Image.Image) -> Any:
        assert self.finder is not None
        device = self.detector_weights.digest.device
        if next(self.finder.parameters()).device != device:
            self.finder.to(device)
        # Half precision would move the boxes by pixels.
        with torch.autocast(device.type, enabled=False):
            boxes, labels, scores = self.finder.find(photo)
        boxes, scores = torch.from_numpy(boxes), torch.from_numpy(scores)
        one_group = torch.zeros(len(boxes), dtype=torch.int64)
        kept = batched_nms(boxes, scores, one_group, self.options.duplicate_iou).numpy()
        return boxes[kept], labels[kept], scores[kept]
