"""The on-disk cache of a frozen detector's objects and feature maps.

An entry is named by a digest of what it depends on: the detector's code, weights and settings, and
the image's pixels and annotations. After a change to any of them, it is never read again.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from sgg.config.load import Config
from sgg.config.roles import EXTERNAL_DETECTOR, only, select_keys
from sgg.io.atomic import atomic_path, remove_partials, write_text
from sgg.io.cache import files_named
from sgg.io.hashing import code_digest, file_digest, json_digest, source_digests, tensor_digest
from sgg.models.base import Model
from sgg.models.detectors.base import Detector
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.outputs import Objects
from sgg.models.relation.model import RelationModel
from sgg.ops.cpu_fast.memory import empty_maps
from sgg.runtime.devices import Precision
from sgg.structures.batch import Batch
from sgg.structures.errors import ConfigError, OutputError
from sgg.structures.protocol import Protocol
from sgg.structures.registry import is_plugged_in

logger = logging.getLogger(__name__)

_SUFFIX = ".safetensors"
_ABANDONED_SECONDS = 3600  # a partial file this old was left by a killed run


class TensorStore:
    """Named tensors in the files `root/owner/key`, each written atomically."""

    def __init__(self, root: Path, owner: str) -> None:
        self._root, self._folder = root, root / owner
        for folder in root.glob("*"):
            remove_partials(folder, _ABANDONED_SECONDS)

    def get(self, key: str) -> dict[str, Tensor] | None:
        """Return an entry and mark it as used, or return None if it is absent or damaged."""
        path = self._path(key)
        try:
            tensors = load_file(path)
        except FileNotFoundError:
            return None
        except (SafetensorError, OSError) as error:
            logger.warning("%s: is damaged (%s), and is computed again.", path, error)
            return None
        with suppress(OSError):  # it may be another user's
            os.utime(path)
        return tensors

    def put(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        """Store an entry, if there is room for it."""
        if self._has_room(sum(tensor.nbytes for tensor in tensors.values())):
            # Copied, because a file cannot hold one piece of memory under two names.
            apart = {name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}
            with atomic_path(self._path(key), scratch=True) as temporary:
                temporary.write_bytes(save(apart))

    def _has_room(self, size: int) -> bool:
        return True

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}{_SUFFIX}"


class LimitedTensorStore(TensorStore):
    """A `TensorStore` whose root holds at most `limit` bytes.

    It evicts the entries that no run has used since this one began, other owners' first. Entries
    in use stay: with a data set that does not fit, evicting them would never give a hit.
    """

    def __init__(self, root: Path, owner: str, limit: int) -> None:
        super().__init__(root, owner)
        self._limit, self._is_full = limit, False
        self._total_file = root / "bytes"  # the total size of all processes' entries
        self._lock = FileLock(root / "lock")
        with self._lock:
            found = {path: path.stat() for path in root.glob(f"*/*{_SUFFIX}")}
            write_text(
                self._total_file,
                str(sum(status.st_size for status in found.values())),
                scratch=True,
            )
        order = sorted(found, key=lambda path: (path.parent == self._folder, found[path].st_mtime))
        self._unused = [(path, found[path]) for path in reversed(order)]

    def _has_room(self, size: int) -> bool:
        size += 1024  # the file's header
        if self._is_full:
            return False
        with self._lock:
            used = int(self._total_file.read_text(encoding="utf-8")) + size
            while used > self._limit and self._unused:
                path, before = self._unused.pop()
                with suppress(OSError):  # gone already, or open on Windows
                    if path.stat().st_mtime_ns == before.st_mtime_ns:
                        path.unlink()
                        used -= before.st_size
            self._is_full = used > self._limit
            write_text(self._total_file, str(used - size if self._is_full else used), scratch=True)
        if self._is_full:
            logger.warning(
                "%s is full at %g GB, so the remaining images' feature maps are computed at every "
                "step. Raise CACHE.MAPS_GB to keep them too.",
                *(self._root, self._limit / 1e9),
            )
        return not self._is_full


FORMAT_VERSION = 1
_BINARY_ATTRIBUTES = "MODEL.ROI_ATTRIBUTE_HEAD.USE_BINARY_LOSS"
_MODEL_CODE = ("models.detectors", "models.backbones", "models.layers", "models.features")
_DETECTOR_CODE = (*_MODEL_CODE, "ops", "structures")
_JITTER = ("BRIGHTNESS", "CONTRAST", "SATURATION", "HUE")
_HALF_EXPONENT = 15  # float16 holds values up to 2 ** 15

Tensors = dict[str, Tensor]


def with_cache_keys(batch: Batch) -> Batch:
    """Return the batch with a digest of each image's pixels. Call it before `to(device)`."""
    if batch.pixels is None:
        return batch
    normalised = batch.to(torch.device("cpu")).pixels  # the batch itself may still hold bytes
    assert normalised is not None
    images = zip(normalised.permute(0, 2, 3, 1), batch.sizes, strict=True)
    keys = (tensor_digest([pixels[:height, :width]]) for pixels, (width, height) in images)
    return replace(batch, keys=tuple(keys))


def attach_cache(model: Model, config: Config, precision: Precision) -> None:
    """Make `model` read and fill CACHE.DIR, if that is set. Its detector's weights must be final.

    Raises:
        ConfigError: if CACHE.MAPS_GB is set without CACHE.DIR.
    """
    runtime = (FORMAT_VERSION, version("sgg"), precision.dtype, precision.device.type)
    if not config.CACHE.DIR:
        if config.CACHE.MAPS_GB:
            raise ConfigError("CACHE.MAPS_GB is set, but CACHE.DIR names no folder. Name one.")
    elif isinstance(detector := model.detector, OpenVocabDetector):
        identity = (*runtime, detector.run_identity(), detector.setup.pixel_format)
        objects, maps = _open_stores(config, identity)
        # With no limit on maps, the tokens count as its detections, which are always kept.
        detector.frozen_features = partial(_tokens, detector.owl_vit.feature_map, maps or objects)
    elif isinstance(model, RelationModel) and model.needs_pixels:
        objects, maps = _open_stores(config, [runtime, *_detector_identity(model, config)])
        model.detect = DetectorCache(model.detector, objects, maps, precision.device)
    else:
        logger.info("This model runs no frozen detector, so it has no use for CACHE.DIR.")


def check_cached_training(config: Config, protocol: Protocol | None) -> None:
    """Raise a `ConfigError` for settings under which no cache entry would be used twice."""
    if not config.CACHE.DIR or protocol is None:
        return
    changes = {f"INPUT.{key} to 0" for key in _JITTER if config.INPUT[key]}
    rcnn = config.MODEL.DETECTOR.NAME == "FasterRCNN" and not config.DATASETS.DETECTIONS
    if rcnn and protocol is Protocol.SGDET and config.MODEL.RPN.FPN_POST_NMS_PER_BATCH:
        changes.add("MODEL.RPN.FPN_POST_NMS_PER_BATCH to False")
    if changes:
        raise ConfigError(
            "With these settings the detector's output for an image differs at every step, so it "
            f'cannot be cached. Set {" and ".join(sorted(changes))}, or CACHE.DIR to "".'
        )


class DetectorCache:
    """A cached `Detector.detect`, whose result is the same on a hit as on a miss."""

    def __init__(
        self,
        detector: Detector,
        objects: TensorStore,
        maps: TensorStore | None,
        device: torch.device,
    ) -> None:
        self._detector, self._objects, self._maps, self._device = detector, objects, maps, device
        self._classes = len(detector.setup.vocabulary.objects)  # those that the stores' names cover

    def __call__(self, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
        if not batch.keys:
            return self._detector.detect(batch, protocol)
        images = [batch.of_image(index) for index in range(len(batch.keys))]
        found, maps = zip(*(self._of_image(image, protocol) for image in images), strict=True)
        return Objects.concatenate(found, batch.sizes).to(self._device), _stack(maps, self._device)

    def _of_image(self, image: Batch, protocol: Protocol) -> tuple[Tensors, Tensors]:
        detector = self._detector
        objects_key, maps_key = self._keys(image, protocol)
        objects = self._objects.get(objects_key)
        maps = self._maps.get(maps_key) if self._maps and detector.setup.needs_maps else None
        if objects is None or (maps is None and detector.channels and detector.setup.needs_maps):
            # Given boxes and labels, a detector computes the maps and nothing else.
            asked = protocol if objects is None else Protocol.PREDCLS
            found, levels = detector.detect(image, asked)
            if objects is None:
                objects = found.map_tensors(Tensor.cpu).tensors()
                self._objects.put(objects_key, objects)
            if maps is None:
                maps = _packed(levels, fp16=detector.training and self._maps is not None)
                if self._maps and levels:
                    self._maps.put(maps_key, maps)
        return objects, maps or {}

    def _keys(self, image: Batch, protocol: Protocol) -> tuple[str, str]:
        """Return the key of an image's objects, and the key of its maps."""
        assert image.pixels is not None
        detector, truth = self._detector, image.annotations[0]
        alone = (*image.keys, detector.training)
        # The padding of its batch changes an image's features, and so what is found in them.
        padded = (*alone, detector.sees_padding and image.pixels.shape)
        is_external = protocol is Protocol.SGDET and detector.external_source
        seen = alone if is_external and not detector.predicts_attributes else padded
        given = (protocol, image.origins, truth.boxes, truth.labels, truth.attributes)
        added = detector.setup.vocabulary.objects[self._classes :]
        return tensor_digest((*seen, *given, *added)), tensor_digest(padded)


def _tokens(
    compute: Callable[[Tensor], Tensor], store: TensorStore, image: Batch, rgb: Tensor
) -> Tensor:
    """Return OWL-ViT's output for an image, through `store`. The layers above it may train."""
    if not image.keys:
        return compute(rgb)
    if (entry := store.get(image.keys[0])) is None:
        entry = {"tokens": compute(rgb).permute(1, 2, 0)}
        store.put(image.keys[0], entry)
    return entry["tokens"].to(rgb.device).permute(2, 0, 1)


def _packed(levels: Sequence[Tensor], *, fp16: bool) -> Tensors:
    """Return one image's maps as they are stored. Only training's are rounded to float16."""
    packed = {}
    for level, features in enumerate(levels):
        cells = features[0].permute(1, 2, 0).contiguous()
        if fp16:
            exponent = torch.frexp(cells.float().abs().max()).exponent - _HALF_EXPONENT
            scale = packed[f"scale_{level}"] = torch.exp2(exponent.float())
            cells = (cells / scale).half()
        packed[str(level)] = cells
    return packed


def _stack(images: Sequence[Mapping[str, Tensor]], device: torch.device) -> list[Tensor]:
    """Return the padded maps of a batch, from what `_packed` stored for each image."""
    levels = []
    for level in range(sum(name.isdigit() for name in images[0])):
        shapes = {image[str(level)].shape for image in images}
        height, width, channels = map(max, zip(*shapes, strict=True))
        features = empty_maps((len(images), channels, height, width), torch.float32, device)
        if len(shapes) > 1:
            features.zero_()
        for slot, image in zip(features.permute(0, 2, 3, 1), images, strict=True):
            cells = image[str(level)].to(device)
            slot[: cells.shape[0], : cells.shape[1]] = cells
            if (scale := image.get(f"scale_{level}")) is not None:
                slot.mul_(scale)
        levels.append(features)
    return levels


def _open_stores(
    config: Config, identity: Iterable[object]
) -> tuple[TensorStore, TensorStore | None]:
    """Return the stores of one detector's objects and, if CACHE.MAPS_GB allows, of its maps."""
    root, limit = Path(config.CACHE.DIR).expanduser(), round(config.CACHE.MAPS_GB * 1e9)
    owner = tensor_digest(identity)[:16]
    # Stored names do not cover sgg's own code. So the first code to use a name records itself,
    # and any other code takes another name.
    code, record = json_digest(source_digests(*_DETECTOR_CODE)), root / "code" / owner
    if not record.is_file():
        with suppress(OutputError):  # a cache may be read-only
            write_text(record, code, scratch=True)
    elif record.read_text("ascii") != code:
        owner = json_digest([owner, code])[:16]
    maps = LimitedTensorStore(root / "maps", owner, limit) if limit else None
    return TensorStore(root / "objects", owner), maps


def _detector_identity(model: RelationModel, config: Config) -> Iterator[object]:
    """Yield everything but the image that the detector's output depends on."""
    yield model.vocabulary.objects, model.vocabulary.attributes
    keys = EXTERNAL_DETECTOR if model.detector.is_external else select_keys("detector")
    # It picks sigmoid or softmax for attributes. The keys of stored entries imply its default.
    if config.settings[_BINARY_ATTRIBUTES] or not model.detector.predicts_attributes:
        keys -= {_BINARY_ATTRIBUTES}
    yield sorted(only(config.settings, keys).items())
    # A plug-in's author changes its code from one run to the next.
    cls: type = type(model.detector)
    yield is_plugged_in(cls) and code_digest(cls)
    for path in files_named([*config.DATASETS.DETECTIONS, *config.MODEL.DETECTOR.OPTIONS.values()]):
        yield file_digest(path)
    for name, tensor in model.detector.state_dict().items():
        yield name
        yield tensor
