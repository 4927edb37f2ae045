"""Writing a relation model as one ONNX graph for each protocol, over one file of weights."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from traceback import extract_tb

import onnxscript
import torch
import torch.nn.functional as F
from onnxscript import ir
from torch import Tensor, nn

from sgg.data.transforms import Preprocessing
from sgg.export import layers  # noqa: F401  (it registers ONNX forms)
from sgg.export.detectors import DetectorGraph, detector_graph
from sgg.export.passes import drop_inner_shapes, read_values
from sgg.export.relations import never_empty, relate
from sgg.export.tracing import trace
from sgg.inference.export_folder import GRAPHS, WEIGHTS
from sgg.models.outputs import Prediction
from sgg.models.relation.head import HEADS
from sgg.models.relation.model import RelationModel
from sgg.structures.batch import Annotation, Batch
from sgg.structures.errors import ConfigError
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

_EXTERNAL_BYTES = 1024  # smaller tensors may be shapes, which a runtime reads from the graph
_MAPPED_BYTES = 1 << 16  # the alignment at which every system can map a part of a file


def exportable_protocols(model: RelationModel, protocols: Iterable[Protocol]) -> list[Protocol]:
    """Return those of `protocols` that `write_graphs` can write, and warn of the others.

    Raises:
        ConfigError: if there is none. It names the part that cannot be exported.
    """
    _check_head(model)
    detector, by_obstacle = detector_graph(model.detector), dict[str | None, list[Protocol]]()
    for protocol in protocols:
        by_obstacle.setdefault(detector.obstacle(protocol), []).append(protocol)
    found = by_obstacle.pop(None, [])
    for obstacle, left_out in by_obstacle.items():
        refusal = f"{' and '.join(left_out)} cannot be exported, because {obstacle}."
        if not found:
            raise ConfigError(f"{refusal} Predict with the checkpoint.")
        logger.warning("%s The export will need given boxes.", refusal)
    return found


def write_graphs(
    model: RelationModel,
    preprocessing: Preprocessing,
    protocols: Sequence[Protocol],
    folder: Path,
    *,
    has_attributes: bool = True,
    detector: DetectorGraph | None = None,
) -> None:
    """Write `PROTOCOL.onnx` for each of `protocols`, and the `weights.bin` that they share.

    Args:
        model: on the CPU, in eval mode.
        preprocessing: the graphs normalise and pad a resized image as it says.
        protocols: some of `exportable_protocols`.
        folder: an existing folder.
        has_attributes: whether a trained layer predicts the vocabulary's attributes. If not, the
            graphs return none, and PredCls takes `given_attributes` where the head reads them.
        detector: replaces the tensor-only form of the model's detector.

    Raises:
        ConfigError: if a part of the model cannot be traced. It names the line.
    """
    detector = detector or detector_graph(model.detector)
    if any(map(detector.reads_pixels, protocols)):
        detector.prepare()
    graphs = _Graphs(model, detector, preprocessing, protocols, has_attributes)
    # One trace for all protocols, so that the backbone is traced once and the weights are shared.
    try:
        whole = trace(graphs, *graphs.example_inputs())
    except (RuntimeError, TypeError) as error:
        raise _untraceable(error) from error
    _write_weights(whole, folder)
    for protocol in protocols:
        ir.save(_part(whole, protocol), folder / GRAPHS[protocol])


def _check_head(model: RelationModel) -> None:
    head = model.head
    if head.exportable:
        return
    name = next((name for name in HEADS if HEADS[name] is type(head)), type(head).__name__)
    if type(head).__module__.startswith("sgg.models."):
        raise ConfigError(
            f"The head {name} cannot be exported, because its VCTree context builds a tree for "
            "each image in Python. Use a model with another head or context, such as MOTIFS."
        )
    raise ConfigError(
        f"The head {name} does not declare that it can be exported. Set `exportable = True` in "
        "its class, and test that with sgg.testing.check_head."
    )


def _untraceable(error: BaseException) -> ConfigError:
    """Return the error for a failed trace, with the line of the model at which it failed."""
    libraries = tuple(str(Path(module.__file__ or "").parent) for module in (torch, onnxscript))
    frames = extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith((*libraries, str(Path(__file__).parent)))]
    where = f" at {own[-1].filename}:{own[-1].lineno}, `{own[-1].line}`" if own else ""
    while error.__cause__:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0]
    return ConfigError(
        f"The model cannot be exported{where}: {cause}\nA head or debiasing method must use only "
        "torch operations that ONNX has, with no Python branch or loop on a tensor's values or "
        "number of rows. Write `rows.shape[0]` for `len(rows)`."
    )


class _Graphs(nn.Module):
    """The graphs of several protocols. Each output is named `PROTOCOL/NAME`."""

    def __init__(
        self,
        model: RelationModel,
        detector: DetectorGraph,
        preprocessing: Preprocessing,
        protocols: Sequence[Protocol],
        has_attributes: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.detector = detector
        self.preprocessing = preprocessing
        self.protocols = protocols
        self.has_attributes = has_attributes

    def example_inputs(self) -> tuple[dict[str, Tensor], dict[str, dict[int, str]]]:
        """Return every input that a graph may have, and the names of its dynamic axes."""
        count, attributes = 7, len(self.model.vocabulary.attributes)
        width, height = self.preprocessing.resized((641, 479))
        given = {
            "given_boxes": torch.zeros(count, 4),
            "given_labels": torch.zeros(count, dtype=torch.int64),
            "given_scores": torch.zeros(count),
            "given_attributes": torch.zeros(count, attributes),
        }
        others = {
            "image": torch.zeros(height, width, 3, dtype=torch.uint8),
            "size": torch.tensor([width, height]),
            "min_object_score": torch.zeros(()),
        }
        axes = {name: {0: "objects"} if name in given else {} for name in others | given}
        return others | given, axes | {"image": {0: "height", 1: "width"}}

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        image, outputs, features = inputs["image"], dict[str, Tensor](), None
        blind = Batch(None, (tuple(inputs["size"].tolist()),), (), (0,))
        seeing = Batch(self._pixels(image), ((image.shape[1], image.shape[0]),), (), (0,))
        if any(map(self.detector.reads_pixels, self.protocols)):
            features = self.detector.features(seeing)
        for protocol in self.protocols:
            seen = (seeing, features) if self.detector.reads_pixels(protocol) else (blind, None)
            own = self._predict(inputs, *seen, protocol)
            outputs |= {f"{protocol}/{name}": tensor for name, tensor in own.items()}
        return outputs

    def _pixels(self, image: Tensor) -> Tensor:
        """Return the (1, 3, H, W) that `Preprocessing.pixels` and `collate` make of an image."""
        # Channels first from the start: arithmetic along an axis of 3 is several times slower.
        rules, values = self.preprocessing, image.permute(2, 0, 1)[None].float() / 255
        if rules.bgr255:
            values = values.flip(1) * 255
        mean, std = torch.tensor([rules.mean, rules.std])[..., None, None]
        values, step = (values - mean) / std, rules.pad_multiple
        if step == 1:
            return values
        below, beside = ((side + step - 1) // step * step - side for side in image.shape[:2])
        return F.pad(values, (0, beside, 0, below))

    def _predict(
        self, inputs: dict[str, Tensor], batch: Batch, features: object, protocol: Protocol
    ) -> dict[str, Tensor]:
        if protocol.gives_boxes:
            count, min_score = inputs["given_boxes"].shape[0], None
            batch = replace(batch, annotations=(self._annotation(inputs, protocol),))
            objects, maps = self.detector.objects(batch, features, protocol)
        else:
            objects, maps = self.detector.objects(batch, features, protocol)
            count, min_score = objects.boxes.shape[0], inputs["min_object_score"]
            objects = objects.map_tensors(never_empty(count, 1))
            objects = replace(objects, counts=(objects.boxes.shape[0],))
        prediction, looks = relate(self.model, objects, maps, protocol, min_score)
        of_objects = {
            "boxes": prediction.boxes,
            "labels": prediction.labels - 1,
            "scores": prediction.scores,
        }
        if self.has_attributes and prediction.attributes is not None:
            of_objects["attributes"] = prediction.attributes[:, 1:]
        if looks is not None:
            of_objects["embeddings"] = looks
        real = torch.arange(count)
        return {name: column[real] for name, column in of_objects.items()} | _triplets(prediction)

    def _annotation(self, inputs: dict[str, Tensor], protocol: Protocol) -> Annotation:
        filled = never_empty(inputs["given_boxes"].shape[0], 0)
        boxes, attributes, scores = filled(inputs["given_boxes"]), None, None
        labels = torch.zeros(boxes.shape[0], dtype=torch.int64)
        if protocol.gives_labels:
            labels = filled(inputs["given_labels"]) + 1
            if self.model.vocabulary.attributes and not self.has_attributes:
                attributes = F.pad(filled(inputs["given_attributes"]), (1, 0))
        if self.model.detector.classifies_boxes:
            scores = filled(inputs["given_scores"])
        return Annotation(boxes, labels, labels.new_zeros(0, 3), attributes, scores)


def _triplets(prediction: Prediction) -> dict[str, Tensor]:
    probabilities, choices = prediction.probabilities[:, 1:], prediction.choices
    predicates = probabilities.argmax(1) if choices is None else choices - 1
    outputs = {
        "pairs": prediction.pairs,
        "predicates": predicates,
        "relation_scores": prediction.probabilities.gather(1, predicates[:, None] + 1)[:, 0],
        "probabilities": probabilities,
    }
    return outputs if choices is None else outputs | {"ranks": torch.arange(choices.shape[0])}


def _write_weights(model: ir.Model, folder: Path) -> None:
    """Move the model's large tensors to the file of weights."""
    with (folder / WEIGHTS).open("wb") as file:
        for name, value in model.graph.initializers.items():
            if (tensor := value.const_value).nbytes < _EXTERNAL_BYTES:
                continue
            alignment = _MAPPED_BYTES if tensor.nbytes >= _MAPPED_BYTES else 64
            file.write(bytes(-file.tell() % alignment))
            value.const_value = ir.ExternalTensor(
                WEIGHTS, file.tell(), tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name
            )
            file.write(tensor.tobytes())


def _part(whole: ir.Model, protocol: Protocol) -> ir.Model:
    """Return a copy of the model with one protocol's outputs, and only what those need."""
    model = ir.from_proto(ir.to_proto(whole))
    graph, prefix = model.graph, f"{protocol}/"
    graph.outputs[:] = [value for value in graph.outputs if value.name.startswith(prefix)]
    # The library's pass would keep all that the body of a removed Loop reads.
    read = set(graph.outputs)
    for node in reversed(list(graph)):
        if read.isdisjoint(node.outputs):
            graph.remove(node)
        else:
            read.update(read_values([node]))
    graph.inputs[:] = [value for value in graph.inputs if value in read]
    for name in [name for name, value in graph.initializers.items() if value not in read]:
        del graph.initializers[name]
    for value in graph.outputs:
        value.name = value.name.removeprefix(prefix)
        is_of_objects = value.name in ("boxes", "labels", "scores", "attributes", "embeddings")
        value.shape = ir.Shape(["objects" if is_of_objects else "pairs", *value.shape[1:]])
    graph.name = str(protocol)
    drop_inner_shapes(graph)
    ir.passes.common.NameFixPass()(model)
    return model
