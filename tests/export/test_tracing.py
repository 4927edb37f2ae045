"""What a trace computes, where torch's exporter or ONNX Runtime alone would be wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxscript import ir

from sgg.export.tracing import trace
from sgg.testing.export import open_session


class Steps(torch.nn.Module):
    def forward(self, inputs):
        logits = inputs["logits"]
        return {
            "sigmoid": logits.sigmoid(),
            "log sigmoid": F.logsigmoid(logits),
            "epsilon": (logits.relu() + 1e-9).log(),
            "neutral": ((logits - torch.tensor([0.0])) / 1).abs(),
            "widened": (logits[:, None] * torch.ones(3)).abs(),
            "rows": logits[torch.tensor([[0, -1], [1, 1]])] + torch.tensor([2])[torch.tensor([0])],
        }


@pytest.fixture(scope="module")
def traced():
    return trace(Steps(), {"logits": torch.zeros(5)}, {"logits": {0: "rows"}})


def test_small_values_keep_their_digits(traced, tmp_path):
    ir.save(traced, tmp_path / "steps.onnx")
    logits = torch.tensor([-60, -19, -15, -1, 0, 15, 19, 60.0])
    found = open_session(tmp_path / "steps.onnx").run(None, {"logits": logits.numpy()})
    for (name, expected), values in zip(Steps()({"logits": logits}).items(), found, strict=True):
        np.testing.assert_allclose(values, expected, rtol=1e-5, err_msg=name, strict=True)


def test_no_node_is_without_effect(traced):
    assert {"Sub", "Div", "GatherND"}.isdisjoint(node.op_type for node in traced.graph)
