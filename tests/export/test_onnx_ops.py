"""The ONNX forms of ROIAlign and NMS against the ops themselves, on sizes other than the traced."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.export import Dim

from sgg.export.onnx_ops import TRANSLATIONS, onnx_forms
from sgg.ops.nms import batched_nms, late_nms
from sgg.ops.roi_align import roi_align


class Ops(torch.nn.Module):
    def forward(self, fine, coarse, boxes, groups, probabilities):
        own, grid = boxes[:, 0], {"scales": [1 / 4, 1 / 8], "resolution": 3}
        return (
            roi_align([fine, coarse], own, groups * 0, groups % 2, sampling_ratio=2, **grid),
            roi_align([fine, coarse], own, groups * 0, None, sampling_ratio=0, **grid),
            batched_nms(own, probabilities[:, 0], groups, 0.25),
            batched_nms(own, probabilities[:, 0], groups, 0.25, 3),
            late_nms(probabilities, boxes, 0.25),
        )


def inputs(count, height=10, width=12):
    """Whole pixels and few distinct scores, so that there are ties and IoUs at the threshold."""
    torch.manual_seed(count)
    corners = torch.randint(0, 8, (count, 4, 2)) * 4.0
    return (
        torch.randn(1, 5, height, width),
        torch.randn(1, 5, height // 2, width // 2),
        torch.cat([corners, corners + torch.randint(0, 6, (count, 4, 2)) * 4 - 1], 2),
        torch.randint(0, 3, (count,)) * 7,
        torch.randint(0, 5, (count, 4)) / 4,
    )


@pytest.fixture(scope="module")
def session():
    maps, rows = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    with onnx_forms():
        program = torch.export.export(Ops(), inputs(7), dynamic_shapes=[maps] * 2 + [rows] * 3)
    model = torch.onnx.export(program, custom_translation_table=TRANSLATIONS, verbose=False)
    return onnxruntime.InferenceSession(model.model_proto.SerializeToString())


@pytest.mark.parametrize("count", [0, 1, 2, 30, 300])
def test_each_form_gives_what_its_op_gives(session, count):
    given = inputs(count, height=14, width=8)
    feed = {each.name: t.numpy() for each, t in zip(session.get_inputs(), given, strict=True)}
    for found, expected in zip(session.run(None, feed), Ops()(*given), strict=True):
        np.testing.assert_allclose(found, expected.numpy(), atol=1e-5, strict=True)
