"""How often the host would wait for a GPU does not grow with the objects or the classes."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from sgg.config.build.model import build_model
from sgg.data.synthetic import VOCABULARY
from sgg.models.relation.head import HEADS
from sgg.models.relation.pair_pruning import TopKPruner
from tests import tiny

# Reading values, results whose size depends on values, and copies between host and device.
WAITS = """item tolist numpy cpu __bool__ __int__ __float__ __index__ equal allclose nonzero
    argwhere unique unique_consecutive masked_select bincount tensor new_tensor as_tensor"""


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            waits = any(map(is_read_by_the_host, indices))
        elif name == "repeat_interleave":
            waits = "output_size" not in options and torch.is_tensor(arguments[-1])
        else:
            waits = name in WAITS.split() or (name == "where" and len(arguments) == 1)
        self.counts[name] += waits
        return function(*arguments, **options)


def is_read_by_the_host(index):
    if torch.is_tensor(index):
        return index.dtype is torch.bool or index.ndim == 0
    return isinstance(index, list)


def waits_of(head, protocol, objects, more_classes):
    torch.manual_seed(0)
    extra = tuple(f"thing {number}" for number in range(more_classes))
    vocabulary = replace(VOCABULARY, objects=VOCABULARY.objects + extra)
    changes = {
        f"{tiny.HEAD}.PREDICTOR": head,
        "MODEL.ROI_HEADS.SCORE_THRESH": 0,
        "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": objects,
        "TEST.RELATION.PAIRS_PER_CHUNK": 8,
    }
    model = build_model(tiny.config(protocol, changes), vocabulary)
    batch = tiny.random_batch([objects, objects])
    with Waits() as training:
        model.train()(batch)
    with torch.no_grad(), Waits() as testing:
        predictions = model.eval().predict(batch, pruner=TopKPruner(3))
    assert all(len(prediction.boxes) >= objects for prediction in predictions)
    return training.counts, testing.counts


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
@pytest.mark.parametrize("head", [name for name in HEADS if name != "LabelGeometryPredictor"])
def test_waits_do_not_grow(head, protocol):
    for few, many in zip(
        waits_of(head, protocol, 4, 0), waits_of(head, protocol, 16, 30), strict=True
    ):
        assert not many - few


def test_the_count_sees_each_kind_of_wait():
    values = torch.arange(4)
    with Waits() as waits:
        _ = values.sum().item(), values[values > 1], values.nonzero(), bool(values[0]), values + 1
    assert waits.counts.total() == 4
