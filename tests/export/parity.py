"""Running a model's ONNX graphs beside the torch model."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
import torch

from sgg.data.samples import SampleMaker, collate
from sgg.data.transforms import Preprocessing, resize
from sgg.export.onnx_graphs import write_graphs
from sgg.models.relation.model import RelationModel
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol
from sgg.testing.export import open_session, run_graph


@dataclass
class Exported:
    model: RelationModel
    preprocessing: Preprocessing
    folder: Path
    sessions: dict = field(default_factory=dict)

    def write(self, protocols):
        """Write the graphs, and assert that they are valid and have standard operators only."""
        write_graphs(self.model, self.preprocessing, protocols, self.folder)
        for protocol in protocols:
            onnx.checker.check_model(path := self.folder / f"{protocol}.onnx", full_check=True)
            written = onnx.load(path, load_external_data=False)
            assert [each.domain for each in written.opset_import] == [""] and not written.functions
            self.sessions[protocol] = open_session(path)
        return self

    def batch(self, photo, given=0, needs_pixels=True):
        """Return a batch of the photo, with that many random boxes and labels."""
        vocabulary, random = self.model.vocabulary, np.random.default_rng(given)
        corners = np.sort(random.uniform(0, 0.9, (given, 2, 2)), 1) + np.array([[0], [0.08]])
        graph = replace(
            SceneGraph.empty(""),
            boxes=(corners * photo.size).reshape(-1, 4).astype(np.float32),
            labels=names(random.choice(vocabulary.objects, given).tolist()),
        )
        maker = SampleMaker(vocabulary, self.preprocessing, needs_pixels=needs_pixels)
        sample = maker.for_test(graph, photo)
        sample = replace(sample, annotation=replace(sample.annotation, attributes=None))
        return replace(collate([sample], self.preprocessing), photos=(resize(photo, sample.size),))

    @torch.no_grad()
    def in_torch(self, batch, protocol):
        return self.model.predict_relations(self.model.encode_objects(batch, protocol))[0]

    def compare(self, photo, protocol=Protocol.SGDET, given=0, min_object_score=0.0):
        """Assert that the objects and the best 20 triplets agree, and return the export's.

        Objects that tie may change places, and so may triplets.
        """
        session = self.sessions[protocol]
        batch = self.batch(photo, given, "image" in [each.name for each in session.get_inputs()])
        found = run_graph(session, batch, min_object_score)
        expected = self.in_torch(batch, protocol)
        assert found.boxes.shape == expected.boxes.shape
        gaps = (found.boxes[:, None] - expected.boxes).abs().amax(2)
        gaps += found.labels[:, None] != expected.labels
        own = torch.arange(len(gaps))
        rows = gaps.argmin(1) if len(gaps) and not given else own
        assert len(rows.unique()) == len(rows) and (gaps[own, rows] < 0.05).all()
        _assert_close(found.scores, expected.scores[rows])
        if expected.attributes is not None:
            _assert_close(found.attributes[:, 1:], expected.attributes[rows, 1:])

        is_shown = (expected.scores[expected.pairs] >= min_object_score).all(1)
        pairs, probabilities = expected.pairs[is_shown], expected.probabilities[is_shown, 1:]
        assert len(found.pairs) == len(pairs)
        places = {tuple(pair): place for place, pair in enumerate(pairs.tolist())}
        best = [places[tuple(pair)] for pair in rows[found.pairs[:20]].tolist()]
        _assert_close(found.probabilities[:20, 1:], probabilities[best])
        scores = probabilities.amax(1) * expected.scores[pairs].prod(1)
        np.testing.assert_allclose(scores[best], scores[:20], rtol=1e-3)
        return found


def _assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
