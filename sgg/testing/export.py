"""Running a head's export on ONNX Runtime, for its contract check. It needs the `export` extra."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.data.transforms import Preprocessing
from sgg.export.detectors import DetectorGraph
from sgg.export.onnx_graphs import write_graphs
from sgg.inference.export_folder import GRAPHS
from sgg.models.outputs import Objects, Prediction
from sgg.models.relation.model import RelationModel
from sgg.structures.batch import Batch
from sgg.structures.protocol import Protocol
from sgg.testing.harness import predict

_PREPROCESSING = Preprocessing((64,), 96, False, (0.5,) * 3, (0.2,) * 3)


class _StandIn(DetectorGraph):
    """The harness's detector, which returns the given boxes in every protocol."""

    def __init__(self, model: RelationModel) -> None:
        super().__init__(model.detector)
        self._detect, self._protocol = model.detect, model.protocol

    def reads_pixels(self, protocol: Protocol) -> bool:
        return True

    def objects(
        self, batch: Batch, features: Any, protocol: Protocol
    ) -> tuple[Objects, list[Tensor]]:
        return self._detect(batch, self._protocol)


def exported_and_expected(
    model: RelationModel, batches: Sequence[Batch]
) -> Iterator[tuple[Prediction, Prediction]]:
    """Export a harness's model once, and yield its prediction and torch's for each batch of one."""
    protocol = Protocol.PREDCLS if model.protocol.gives_labels else Protocol.SGCLS
    # The graph takes the boxes, so it pairs them all and ranks them as for given ones.
    model.rules = replace(model.rules, test_overlapping_only=False)
    with TemporaryDirectory() as folder:
        write_graphs(
            model.eval(),
            _PREPROCESSING,
            [protocol],
            Path(folder),
            has_attributes=not protocol.gives_labels,
            detector=_StandIn(model),
        )
        session = open_session(Path(folder) / GRAPHS[protocol])
        for batch in batches:
            pixels = _PREPROCESSING.pixels(batch.photos[0], batch.sizes[0]).permute(2, 0, 1)
            yield run_graph(session, batch), predict(model, replace(batch, pixels=pixels[None]))[0]
        del session  # Windows removes no file that is mapped


def open_session(path: Path) -> Any:
    """Return a session on as many threads as torch has. It logs nothing, since errors raise."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options)


def run_graph(session: Any, batch: Batch, min_object_score: float = 0.0) -> Prediction:
    """Return a graph's outputs for a batch of one photo, with the torch model's ids and columns."""
    (truth,) = batch.annotations
    inputs = {
        "image": batch.photos[0],
        "size": batch.sizes[0],
        "min_object_score": np.float32(min_object_score),
        "given_boxes": truth.boxes,
        "given_labels": truth.labels - 1,
        "given_scores": torch.ones(len(truth.boxes)),
        "given_attributes": None if truth.attributes is None else truth.attributes[:, 1:],
    }
    fed = {each.name: np.asarray(inputs[each.name]) for each in session.get_inputs()}
    names = (each.name for each in session.get_outputs())
    found = dict(zip(names, map(torch.from_numpy, session.run(None, fed)), strict=True))
    probabilities = found["probabilities"]
    return Prediction(
        found["boxes"],
        found["labels"] + 1,
        found["scores"],
        found["pairs"],
        torch.cat([1 - probabilities.sum(1, keepdim=True), probabilities], 1),
        F.pad(found["attributes"], (1, 0)) if "attributes" in found else None,
        found["predicates"] + 1 if "ranks" in found else None,
    )
