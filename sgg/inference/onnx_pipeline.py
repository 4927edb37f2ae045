"""The prediction pipeline of an export, on ONNX Runtime. Nothing here imports torch."""

import os
from collections.abc import Iterable, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sgg.formats.given_objects import UNLABELLED
from sgg.inference.export_folder import GRAPHS, NO_FEATURES, WEIGHTS, read_manifest, verify_file
from sgg.inference.inputs import Input, ObjectValidator
from sgg.inference.pipeline import Features, ImageState, Pipeline
from sgg.inference.postprocess import PostprocessOptions
from sgg.io.hashing import bytes_digest
from sgg.io.images import resize, warn_of_other_size
from sgg.structures.batch import Size
from sgg.structures.boxes import clip, resized_size, scale_boxes
from sgg.structures.errors import CheckpointError, ConfigError, ResourceError
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary, named_attributes

Arrays = dict[str, NDArray[Any]]

_CUDA = "CUDAExecutionProvider"
_FLAGS = {"settings": "--set"}  # of the keywords of `sgg.load` that are spelled otherwise
_FIXED_AT_EXPORT = ("names", "predicates", "config_file", "settings", "fast")


class OnnxModel:
    """The graphs of an export folder. Each is loaded when it is first used."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        try:
            import onnxruntime
        except ImportError as error:
            raise ConfigError(
                f"{folder}: is an ONNX export, which needs onnxruntime ({error}). Install sgg's "
                "extra `onnx`: in its clone, pip install '.[onnx]'."
            ) from error
        self._runtime = onnxruntime
        self.device = _checked_device(device, _CUDA in onnxruntime.get_available_providers())
        self._sessions: dict[Protocol, Any] = {}
        self._check: Future[None] | None = None  # of the weights, which the graphs share

    @property
    def vocabulary(self) -> Vocabulary:
        return self.manifest.vocabulary

    def extend_vocabulary(self, labels: Iterable[str]) -> list[str]:
        return self.vocabulary.unknown_labels(labels)

    def session(self, protocol: Protocol) -> Any:
        """Return the `InferenceSession` of a protocol's graph, whose files have been verified."""
        if protocol not in self._sessions:
            verify_file(self.folder, GRAPHS[protocol], self.manifest)
            with ThreadPoolExecutor(1) as pool:  # checking the weights takes as long as loading
                self._check = self._check or pool.submit(
                    verify_file, self.folder, WEIGHTS, self.manifest
                )
                try:
                    session = self._new_session(self.folder / GRAPHS[protocol])
                finally:
                    self._check.result()
            self._sessions[protocol] = session
        return self._sessions[protocol]

    def run(self, protocol: Protocol, inputs: Mapping[str, Any]) -> Arrays:
        """Return a graph's outputs by name, given at least the `inputs` that it takes."""
        session = self.session(protocol)
        try:
            outputs = session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})
        except Exception as error:  # its classes have no common base
            if "alloc" not in str(error):
                raise
            raise ResourceError("Out of memory. Free some, or relate fewer objects.") from error
        return {each.name: rows for each, rows in zip(session.get_outputs(), outputs, strict=True)}

    def _new_session(self, path: Path) -> Any:
        options = self._runtime.SessionOptions()
        options.log_severity_level = 4  # failures are raised, and need no second report
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # as torch does
            options.intra_op_num_threads = int(threads)
        # Threads that spin between images would slow down decoding and drawing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self.device == "cpu" and not self.manifest.optimize_on_load:
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        providers: list[Any] = ["CPUExecutionProvider"]
        if self.device != "cpu":
            providers.insert(0, (_CUDA, {"device_id": self.device[5:], "use_tf32": 0}))
        try:
            session = self._runtime.InferenceSession(path, options, providers, enable_fallback=0)
        except Exception as error:
            raise CheckpointError(
                f"{path}: onnxruntime {self._runtime.__version__} cannot load it on {self.device} "
                f"({str(error).strip()}). Upgrade onnxruntime, or run `sgg export` again."
            ) from error
        if self.device != "cpu" and _CUDA not in session.get_providers():
            raise ConfigError(
                f"onnxruntime cannot start on {self.device}. Install the CUDA and cuDNN that "
                "onnxruntime-gpu needs, or add --device cpu."
            )
        return session


def _checked_device(name: str, has_cuda: bool) -> str:
    if name == "auto":
        name = "cuda" if has_cuda else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name == "cpu" or (has_cuda and name[:5] == "cuda:" and name[5:].isdecimal()):
        return name
    raise ConfigError(
        f"An export cannot run on the device {name} here. Use cpu, or for cuda, install "
        "onnxruntime-gpu in place of onnxruntime."
    )


@dataclass(eq=False)
class _OnnxImage(ImageState):
    blank: SceneGraph  # the id, the path, and the frame of the boxes
    full_size: Size
    size: Size  # after resizing
    pixels: NDArray[np.uint8] | None  # (H, W, 3) RGB
    outputs: Arrays = field(init=False)  # of the last forward pass


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxPipeline(Pipeline[_OnnxImage]):
    """The pipeline of an export folder."""

    model: OnnxModel

    @property
    def vocabulary(self) -> Vocabulary:
        return self.model.vocabulary

    @property
    def detector(self) -> None:
        if Protocol.SGDET not in self.validator.protocols:
            raise ConfigError(
                f"{self.model.folder}: this export finds no objects itself. Give it --boxes (in "
                "Python, boxes=)."
            )
        self.model.session(Protocol.SGDET)

    @property
    def default_min_score(self) -> float:
        return self.thresholds.min_object_score or 0.0

    def _decode(self, given: Input, detector: object, options: PostprocessOptions) -> _OnnxImage:
        manifest = self.model.manifest
        are_labelled = given.has_boxes and UNLABELLED not in given.graph.labels
        needs_pixels = manifest.needs_pixels and not (are_labelled and self.classifies_boxes)
        blank, photo = given.open(needs_photo=needs_pixels)
        assert blank.width and blank.height
        full_size, resizing = (blank.width, blank.height), manifest.resizing
        seen = photo.size if photo and needs_pixels else full_size
        if seen != full_size:
            warn_of_other_size(blank.id, full_size, seen)
        size = resized_size(seen, resizing.short_side, resizing.longest_side)
        pixels = np.asarray(resize(photo, size)) if photo and needs_pixels else None
        return _OnnxImage(given, options, blank, full_size, size, pixels)

    def _find(self, image: _OnnxImage) -> SceneGraph:
        return self._forward(image, image.blank, Protocol.SGDET)

    def _forward(self, image: _OnnxImage, objects: SceneGraph, protocol: Protocol) -> SceneGraph:
        options, ids, given = image.options, self.vocabulary.object_ids, objects.object_scores
        labels = np.array([ids.get(label, 0) - 1 for label in objects.labels], np.int64)
        scores = np.ones(len(labels), np.float32)
        threshold = options.min_object_score
        inputs = {
            "image": image.pixels,
            "size": np.array(image.size, np.int64),
            "given_boxes": scale_boxes(
                clip(objects.boxes, *image.full_size), image.full_size, image.size
            ),
            "given_labels": labels,
            "given_scores": scores,
            "given_attributes": self.vocabulary.multi_hot_attributes(objects)[:, 1:],
            "min_object_score": np.array(
                self.default_min_score if threshold is None else threshold, np.float32
            ),
        }
        if self.classifies_boxes and given is not None:
            scores = given
        if protocol is Protocol.PREDCLS and (missing := labels < 0).any():
            guessed = self.model.run(Protocol.SGCLS, inputs)
            labels = np.where(missing, guessed["labels"], labels)
            scores = np.where(missing, scores * guessed["scores"], scores)
        image.outputs = self.model.run(
            protocol, inputs | {"given_labels": labels, "given_scores": scores}
        )
        image.rows = np.arange(len(image.outputs["boxes"]))
        return self._graph(image)

    def _graph(self, image: _OnnxImage) -> SceneGraph:
        """Return the last outputs as a graph, in the image's own pixels."""
        outputs, vocabulary, options = image.outputs, self.vocabulary, image.options
        if not all(np.isfinite(outputs[n]).all() for n in ("boxes", "scores", "relation_scores")):
            raise CheckpointError(
                f"Image {image.blank.id}: the model's output is not finite, so its weights have "
                "diverged. Export an earlier checkpoint."
            )
        related = outputs["predicates"] >= 0
        graph = replace(
            image.blank,
            boxes=scale_boxes(outputs["boxes"], image.size, image.full_size),
            labels=names(vocabulary.objects[row] for row in outputs["labels"].tolist()),
            object_scores=outputs["scores"],
            pairs=outputs["pairs"][related],
            predicates=names(vocabulary.predicates)[outputs["predicates"][related]],
            relation_scores=outputs["relation_scores"][related],
            ranks=outputs["ranks"][related] if "ranks" in outputs else None,
        )
        if not self.has_attributes or options.attributes is False:
            return graph
        if "attributes" in outputs:
            with_background = np.pad(outputs["attributes"], ((0, 0), (1, 0)))
            limits = (options.min_attribute_score, options.max_attributes)
            return replace(graph, **named_attributes(with_background, vocabulary, *limits))
        if options.attributes:
            raise ConfigError(
                f"{self.model.folder}: this export predicts attributes only for its own "
                "detections. Leave out --attributes, or use the checkpoint."
            )
        return graph

    def _probabilities(self, image: _OnnxImage, pairs: NDArray[np.int64]) -> NDArray[np.float32]:
        is_same = (image.rows[pairs][:, None] == image.outputs["pairs"]).all(2)
        return image.outputs["probabilities"][is_same.argmax(1)]

    def _features(self, image: _OnnxImage, graph: SceneGraph) -> Features:
        raise ConfigError(f"{self.model.folder}: {NO_FEATURES}")

    def _embeddings(self, image: _OnnxImage) -> NDArray[np.float32] | None:
        return image.outputs["embeddings"][image.rows] if "embeddings" in image.outputs else None


def load_export(
    folder: Path, device: str, rename: Mapping[str, str], others: Mapping[str, object]
) -> OnnxPipeline:
    """Return the pipeline of an export folder.

    Args:
        folder: what `sgg export` wrote.
        device: as for `sgg.load`.
        rename: as for `sgg.load`.
        others: the keywords of `sgg.load` that only a checkpoint takes. Any that is set is refused.

    Raises:
        SggError: if the folder is incomplete or damaged, or ONNX Runtime is not installed.
    """
    for keyword, value in others.items():
        if len(value) if isinstance(value, Sized) else value:
            flag = _FLAGS.get(keyword, f"--{keyword.replace('_', '-')}")
            hint = "Give it to `sgg export`" if keyword in _FIXED_AT_EXPORT else "Leave it out"
            raise ConfigError(
                f"{folder}: is an export, which takes no {flag}. {hint}, or use the checkpoint."
            )
    model = OnnxModel(folder, device)
    manifest = model.manifest
    return OnnxPipeline(
        device=model.device,
        validator=ObjectValidator(
            model,
            manifest.protocols,
            {**manifest.renames, **rename},
            other_way="export open-vocab with them among its --names",
        ),
        identity=lambda: {"model": bytes_digest([msgspec.json.encode(manifest)])},
        thresholds=manifest.thresholds,
        has_attributes=manifest.has_attributes,
        classifies_boxes=manifest.classifies_boxes,
        spelling=manifest.spelling,
        model=model,
    )
