"""The export of causal MOTIFS with TDE gives what the original gave."""

import numpy as np
import pytest

import sgg
from sgg.checkpoints.load_model import load_model
from sgg.config.build.transforms import build_preprocessing
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.data.samples import SampleMaker, collate
from sgg.structures.boxes import scale_boxes
from sgg.structures.protocol import Protocol
from sgg.testing.export import run_graph
from tests.export.parity import Exported
from tests.reference.recorded import CASES, CONFIG, HERE
from tests.reference.test_recorded_cases import BOX_LIMIT, SCORE_LIMIT, TEST_SET


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("causal_motifs_sum_tde_sgdet", 6),
        pytest.param("full_causal_motifs_sum_tde_sgdet", 1, marks=pytest.mark.slow),
    ],
)
def test_case(name, images, recorded_data, recorded_weights, tmp_path):
    case, graphs = CASES[name], list(sgg.read(TEST_SET))[:images]
    config = make_config(read_config_file(CONFIG), read_overrides(case["overrides"]))
    config, model, _ = load_model(recorded_weights(case), config)
    protocol = Protocol(case["protocol"])
    preprocessing = build_preprocessing(config, training=False)
    session = Exported(model.eval(), preprocessing, tmp_path).write([protocol]).sessions[protocol]
    maker = SampleMaker(model.vocabulary, preprocessing, needs_photos=True)
    recorded, limit = np.load(HERE / case["predictions"]), SCORE_LIMIT[protocol]

    assert len(graphs) == images
    for graph in graphs:
        theirs = {key.partition("/")[2]: recorded[key] for key in recorded if graph.id in key}
        sample = maker.for_test(graph)
        found = run_graph(session, collate([sample], preprocessing))
        boxes = scale_boxes(found.boxes.numpy(), sample.size, sample.full_size)
        assert found.labels.tolist() == theirs["labels"].tolist()
        assert np.abs(found.scores.numpy() - theirs["scores"]).max() <= limit
        assert np.abs(boxes - theirs["boxes"]).max() <= BOX_LIMIT
        assert len(found.pairs) == theirs["num_pairs"]
        row_of = {tuple(pair): row for row, pair in enumerate(found.pairs.tolist())}
        rows = [row_of[tuple(pair)] for pair in theirs["rel_pair_idxs"].tolist()]
        assert np.abs(found.probabilities.numpy()[rows] - theirs["rel_scores"]).max() <= limit
        ranked = found.probabilities[:, 1:].amax(1) * found.scores[found.pairs].prod(1)
        assert (ranked[rows] - ranked[: len(rows)]).abs().max() <= limit
