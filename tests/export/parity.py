"""Running a model's ONNX graphs beside the torch model."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image

from sgg.data.samples import SampleMaker, collate
from sgg.data.transforms import Preprocessing
from sgg.export.onnx_graphs import write_graphs
from sgg.models.relation.model import RelationModel
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol


@dataclass
class Exported:
    model: RelationModel
    preprocessing: Preprocessing
    folder: Path
    sessions: dict = field(default_factory=dict)

    def write(self, protocols=tuple(Protocol)):
        write_graphs(self.model, self.preprocessing, protocols, self.folder)
        for protocol in protocols:
            onnx.checker.check_model(path := self.folder / f"{protocol}.onnx")
            written = onnx.load(path, load_external_data=False)
            assert [each.domain for each in written.opset_import] == [""] and not written.functions
        return self

    def compare(self, photo, protocol=Protocol.SGDET, given=0, min_object_score=0.0):
        """Assert that the objects and the best 20 triplets agree, and return the graph's outputs.

        Objects that tie may change places, and so may triplets.
        """
        found, expected = self._both(photo, protocol, given, min_object_score)
        boxes, labels = expected.boxes.numpy(), expected.labels.numpy() - 1
        assert found["boxes"].shape == boxes.shape
        gaps = abs(found["boxes"][:, None] - boxes).max(2) + (found["labels"][:, None] != labels)
        rows = gaps.argmin(1) if len(gaps) and not given else np.arange(len(gaps))
        assert len({*rows}) == len(rows) and (gaps[np.arange(len(rows)), rows] < 0.05).all()
        np.testing.assert_allclose(found["scores"], expected.scores.numpy()[rows], atol=1e-3)
        if expected.attributes is not None:
            wanted = expected.attributes.numpy()[rows, 1:]
            np.testing.assert_allclose(found["attributes"], wanted, atol=1e-3)

        is_shown = (expected.scores[expected.pairs] >= min_object_score).all(1)
        pairs, probabilities = expected.pairs[is_shown], expected.probabilities[is_shown, 1:]
        assert len(found["pairs"]) == len(pairs)
        places = {tuple(pair): place for place, pair in enumerate(pairs.tolist())}
        best = [places[tuple(pair)] for pair in rows[found["pairs"][:20]].tolist()]
        np.testing.assert_allclose(found["probabilities"][:20], probabilities[best], atol=1e-3)
        scores = probabilities.amax(1) * expected.scores[pairs].prod(1)
        np.testing.assert_allclose(scores[best], scores[:20], rtol=1e-3)
        return found

    def _both(self, photo, protocol, given, min_object_score):
        model, random = self.model, np.random.default_rng(given)
        corners = np.sort(random.uniform(0, 0.9, (given, 2, 2)), 1) + np.array([[0], [0.08]])
        graph = replace(
            SceneGraph.empty(""),
            boxes=(corners * photo.size).reshape(-1, 4).astype(np.float32),
            labels=names(random.choice(model.vocabulary.objects, given).tolist()),
        )
        if protocol not in self.sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            path = self.folder / f"{protocol}.onnx"
            self.sessions[protocol] = onnxruntime.InferenceSession(path, options)
        session = self.sessions[protocol]
        inputs = [each.name for each in session.get_inputs()]
        maker = SampleMaker(model.vocabulary, self.preprocessing, needs_pixels="image" in inputs)
        sample = maker.for_test(graph, photo)
        batch = collate(
            [replace(sample, annotation=replace(sample.annotation, attributes=None))],
            self.preprocessing,
        )
        with torch.no_grad():
            (expected,) = model.predict_relations(model.encode_objects(batch, protocol))
        feed = {
            "image": np.asarray(photo.resize(sample.size, Image.Resampling.BILINEAR)),
            "size": np.array(sample.size),
            "given_boxes": sample.annotation.boxes.numpy(),
            "given_labels": sample.annotation.labels.numpy() - 1,
            "given_scores": np.ones(given, np.float32),
            "min_object_score": np.array(min_object_score, np.float32),
        }
        outputs = session.run(None, {name: feed[name] for name in inputs})
        return dict(
            zip((each.name for each in session.get_outputs()), outputs, strict=True)
        ), expected
