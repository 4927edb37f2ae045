"""The on-disk cache of a frozen detector's objects and feature maps.

An entry is named by the digest of everything that it depends on, from the weights to the pixels
that went in. After any change it is never asked for again, so it cannot be read stale.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from sgg.config.load import Config
from sgg.config.roles import EXTERNAL_DETECTOR, only, select_keys
from sgg.io.atomic import atomic_path, write_text
from sgg.io.cache import files_named
from sgg.io.hashing import code_digest, file_digest, tensor_digest
from sgg.models.base import Model
from sgg.models.detectors.base import Detector
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.outputs import Objects
from sgg.models.relation.model import RelationModel
from sgg.ops.cpu_fast.memory import empty_maps
from sgg.runtime.devices import Precision
from sgg.structures.batch import Batch
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol
from sgg.structures.registry import is_plugged_in

logger = logging.getLogger(__name__)

_SUFFIX = ".safetensors"
_ABANDONED_SECONDS = 3600  # a partial file of this age is that of a killed run


class TensorStore:
    """Holds `root/owner/key`. An entry is there whole, or not at all."""

    def __init__(self, root: Path, owner: str) -> None:
        self._root, self._folder = root, root / owner
        for partial in root.glob("*/.*.partial"):
            with suppress(OSError):  # another process was first
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()

    def get(self, key: str) -> dict[str, Tensor] | None:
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
        if self._has_room(sum(tensor.nbytes for tensor in tensors.values())):
            # Copied, because a file cannot hold one piece of memory under two names.
            apart = {name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}
            with atomic_path(self._path(key)) as partial:
                partial.write_bytes(save(apart))

    def _has_room(self, size: int) -> bool:
        return True

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}{_SUFFIX}"


class LimitedShelf(TensorStore):
    """Makes room by removing what no run has used since this one began, other owners' first.

    What is in use stays: with a data set that does not fit, replacing it would never give a hit.
    """

    def __init__(self, root: Path, owner: str, limit: int) -> None:
        super().__init__(root, owner)
        self._limit, self._is_full = limit, False
        self._tally = root / "bytes"  # of all processes' entries
        self._lock = FileLock(root / "lock")
        with self._lock:
            found = {path: path.stat() for path in root.glob(f"*/*{_SUFFIX}")}
            write_text(self._tally, str(sum(status.st_size for status in found.values())))
        order = sorted(found, key=lambda path: (path.parent == self._folder, found[path].st_mtime))
        self._unused = [(path, found[path]) for path in reversed(order)]

    def _has_room(self, size: int) -> bool:
        size += 1024  # the file's header
        if self._is_full:
            return False
        with self._lock:
            used = int(self._tally.read_text(encoding="utf-8")) + size
            while used > self._limit and self._unused:
                path, before = self._unused.pop()
                with suppress(OSError):  # gone already, or open on Windows
                    if path.stat().st_mtime_ns == before.st_mtime_ns:
                        path.unlink()
                        used -= before.st_size
            self._is_full = used > self._limit
            write_text(self._tally, str(used - size if self._is_full else used))
        if self._is_full:
            logger.warning(
                "%s is full at %g GB, so the remaining photos' feature maps are computed at every "
                "step. Raise CACHE.MAPS_GB to keep them too.",
                *(self._root, self._limit / 1e9),
            )
        return not self._is_full


FORMAT_VERSION = 1
_BINARY_ATTRIBUTES = "MODEL.ROI_ATTRIBUTE_HEAD.USE_BINARY_LOSS"
_JITTER = ("BRIGHTNESS", "CONTRAST", "SATURATION", "HUE")
_HALF_EXPONENT = 15  # float16 holds values up to 2 ** 15

Tensors = dict[str, Tensor]


def with_cache_keys(batch: Batch) -> Batch:
    """Digest the photos while they are on the host."""
    if batch.pixels is None:
        return batch
    photos = zip(batch.pixels.permute(0, 2, 3, 1), batch.sizes, strict=True)
    keys = (tensor_digest([pixels[:height, :width]]) for pixels, (width, height) in photos)
    return replace(batch, keys=tuple(keys))


def attach_cache(model: Model, config: Config, precision: Precision) -> None:
    """Have `model` read and fill CACHE.DIR. Its detector must hold its final weights."""
    if not config.CACHE.DIR:
        if config.CACHE.MAPS_GB:
            raise ConfigError("CACHE.MAPS_GB is set, but CACHE.DIR names no folder. Name one.")
    elif isinstance(detector := model.detector, OpenVocabDetector):
        device = precision.device
        frozen = (FORMAT_VERSION, version("sgg"), precision.dtype, device.type)
        owner = tensor_digest([*frozen, detector.run_identity(), detector.setup.pixel_format])[:16]
        detector.frozen_features = _TokenCache(detector.owl_vit.feature_map, config, owner)
    elif isinstance(model, RelationModel) and model.needs_pixels:
        owner = tensor_digest(_detector_identity(model, config, precision))[:16]
        model.detect = DetectorCache(model.detector, config, owner, precision.device)
    else:
        logger.info("This model runs no frozen detector, so it has no use for CACHE.DIR.")


def check_cached_training(config: Config, protocol: Protocol | None) -> None:
    """Refuse the settings under which a photo's outputs could never be used twice."""
    if not config.CACHE.DIR or protocol is None:
        return
    faults = {f"INPUT.{key} to 0" for key in _JITTER if config.INPUT[key]}
    rcnn = config.MODEL.DETECTOR.NAME == "FasterRCNN" and not config.DATASETS.DETECTIONS
    if rcnn and protocol is Protocol.SGDET and config.MODEL.RPN.FPN_POST_NMS_PER_BATCH:
        faults.add("MODEL.RPN.FPN_POST_NMS_PER_BATCH to False")
    if faults:
        raise ConfigError(
            "With these settings the detector's output for a photo differs at every step, so it "
            f'cannot be cached. Set {" and ".join(sorted(faults))}, or CACHE.DIR to "".'
        )


class DetectorCache:
    """Stands in for `Detector.detect`. What it returns does not depend on what it already holds."""

    def __init__(self, detector: Detector, config: Config, owner: str, device: torch.device):
        self._detector, self._device = detector, device
        self._classes = len(detector.setup.vocabulary.objects)  # those that `owner` covers
        root = Path(config.CACHE.DIR).expanduser()
        self._objects = TensorStore(root / "objects", owner)
        limit = round(config.CACHE.MAPS_GB * 1e9)
        self._maps = LimitedShelf(root / "maps", owner, limit) if limit else None

    def __call__(self, batch: Batch, protocol: Protocol) -> tuple[Objects, list[Tensor]]:
        if not batch.keys:
            return self._detector.detect(batch, protocol)
        photos = [batch.of_image(image) for image in range(len(batch.keys))]
        found, maps = zip(*(self._of_photo(photo, protocol) for photo in photos), strict=True)
        return Objects.concatenate(found, batch.sizes).to(self._device), _stack(maps, self._device)

    def _of_photo(self, photo: Batch, protocol: Protocol) -> tuple[Tensors, Tensors]:
        detector = self._detector
        objects_key, maps_key = self._keys(photo, protocol)
        objects = self._objects.get(objects_key)
        maps = self._maps.get(maps_key) if self._maps and detector.setup.needs_maps else None
        if objects is None or (maps is None and detector.channels and detector.setup.needs_maps):
            # Given boxes and labels, a detector computes the maps and nothing else.
            asked = protocol if objects is None else Protocol.PREDCLS
            found, levels = detector.detect(photo, asked)
            if objects is None:
                objects = found.map_tensors(Tensor.cpu).tensors()
                self._objects.put(objects_key, objects)
            if maps is None:
                maps = _packed(levels, fp16=detector.training and self._maps is not None)
                if self._maps and levels:
                    self._maps.put(maps_key, maps)
        return objects, maps or {}

    def _keys(self, photo: Batch, protocol: Protocol) -> tuple[str, str]:
        """Return that of the objects, and that of the maps."""
        assert photo.pixels is not None
        detector, truth = self._detector, photo.annotations[0]
        alone = (*photo.keys, detector.training)
        # The padding of its batch changes a photo's features, and so what is found in them.
        padded = (*alone, detector.sees_padding and photo.pixels.shape)
        from_outside = protocol is Protocol.SGDET and detector.outside_source
        seen = alone if from_outside and not detector.predicts_attributes else padded
        given = (protocol, photo.origins, truth.boxes, truth.labels, truth.attributes)
        added = detector.setup.vocabulary.objects[self._classes :]
        return tensor_digest((*seen, *given, *added)), tensor_digest(padded)


class _TokenCache:
    """Keeps OWL-ViT's output for each photo, so that the layers above it are free to train."""

    def __init__(self, compute: Callable[[Tensor], Tensor], config: Config, owner: str) -> None:
        root, limit = Path(config.CACHE.DIR).expanduser(), round(config.CACHE.MAPS_GB * 1e9)
        self._compute = compute
        # With no limit on maps, they count as its detections, which are always kept.
        self._store = (
            LimitedShelf(root / "maps", owner, limit)
            if limit
            else TensorStore(root / "objects", owner)
        )

    def __call__(self, photo: Batch, rgb: Tensor) -> Tensor:
        if not photo.keys:
            return self._compute(rgb)
        if (entry := self._store.get(photo.keys[0])) is None:
            entry = {"tokens": self._compute(rgb).permute(1, 2, 0)}
            self._store.put(photo.keys[0], entry)
        return entry["tokens"].to(rgb.device).permute(2, 0, 1)


def _packed(levels: Sequence[Tensor], *, fp16: bool) -> Tensors:
    """Test results must not move, so only training's maps are rounded to float16."""
    packed = {}
    for level, features in enumerate(levels):
        cells = features[0].permute(1, 2, 0).contiguous()
        if fp16:
            exponent = torch.frexp(cells.float().abs().max()).exponent - _HALF_EXPONENT
            scale = packed[f"scale_{level}"] = torch.exp2(exponent.float())
            cells = (cells / scale).half()
        packed[str(level)] = cells
    return packed


def _stack(photos: Sequence[Mapping[str, Tensor]], device: torch.device) -> list[Tensor]:
    levels = []
    for level in range(sum(name.isdigit() for name in photos[0])):
        shapes = {photo[str(level)].shape for photo in photos}
        height, width, channels = map(max, zip(*shapes, strict=True))
        features = empty_maps((len(photos), channels, height, width), torch.float32, device)
        if len(shapes) > 1:
            features.zero_()
        for slot, photo in zip(features.permute(0, 2, 3, 1), photos, strict=True):
            cells = photo[str(level)].to(device)
            slot[: cells.shape[0], : cells.shape[1]] = cells
            if (scale := photo.get(f"scale_{level}")) is not None:
                slot.mul_(scale)
        levels.append(features)
    return levels


def _detector_identity(
    model: RelationModel, config: Config, precision: Precision
) -> Iterable[object]:
    yield FORMAT_VERSION, version("sgg"), precision.dtype, precision.device.type
    yield model.vocabulary.objects, model.vocabulary.attributes
    keys = EXTERNAL_DETECTOR if model.detector.is_outside else select_keys("detector")
    # It picks sigmoid or softmax for attributes. The keys of stored entries imply its default.
    if config.settings[_BINARY_ATTRIBUTES] or not model.detector.predicts_attributes:
        keys -= {_BINARY_ATTRIBUTES}
    yield sorted(only(config.settings, keys).items())
    # A plug-in's author changes its code from one run to the next.
    kind: type = type(model.detector)
    yield is_plugged_in(kind) and code_digest(kind)
    for path in files_named([*config.DATASETS.DETECTIONS, *config.MODEL.DETECTOR.OPTIONS.values()]):
        yield file_digest(path)
    for name, tensor in model.detector.state_dict().items():
        yield name
        yield tensor
