"""Whole models, over a real Faster R-CNN. `test_head_contract.py` has each head's promises."""

import itertools
from dataclasses import replace

import pytest
import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sgg.checkpoints.load_model import to_device
from sgg.config.build.model import build_model
from sgg.data.synthetic import VOCABULARY
from sgg.engine.solver import build_optimizer
from sgg.engine.step import TrainStep
from sgg.models.relation.head import Feature
from sgg.runtime.devices import Precision
from sgg.runtime.world import DistContext
from sgg.structures.batch import Batch
from sgg.structures.errors import CheckpointError
from sgg.testing.harness import backward, predict
from tests import tiny
from tests.tiny import HEAD, random_batch

EFFECT = f"{HEAD}.CAUSAL.EFFECT_TYPE"
HEADS = {
    "frequency": {f"{HEAD}.PREDICTOR": "FrequencyPredictor"},
    "motifs": {f"{HEAD}.PREDICTOR": "MotifPredictor"},
    "imp": {f"{HEAD}.PREDICTOR": "IMPPredictor", f"{HEAD}.OPTIONS.hidden_dim": 8},
    "vctree": {f"{HEAD}.PREDICTOR": "VCTreePredictor"},
    "transformer": {f"{HEAD}.PREDICTOR": "TransformerPredictor"},
    "causal": {EFFECT: "TDE"},
    "vtranse": {EFFECT: "TE", f"{HEAD}.CAUSAL.CONTEXT_LAYER": "vtranse"},
    "gated": {
        EFFECT: "TE",
        f"{HEAD}.CAUSAL.FUSION_TYPE": "gate",
        f"{HEAD}.CAUSAL.SEPARATE_SPATIAL": True,
    },
}
MODELS = [("causal", "detector"), *itertools.product(HEADS, ["predcls", "sgcls", "sgdet"])]


def make(head, protocol, more=None):
    torch.manual_seed(0)
    return build_model(tiny.config(HEADS[head], protocol, more or {}), VOCABULARY)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices, self.permutations = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves((result, args)):
            if isinstance(tensor, torch.Tensor):
                self.devices.setdefault(tensor.device.type, operation)
        if "randperm" in str(operation):
            assert kwargs["generator"] is not None
            self.permutations += 1
        return result


@pytest.mark.parametrize(("head", "protocol"), MODELS)
def test_no_tensor_is_made_on_the_default_device(head, protocol):
    model, batch = make(head, protocol), random_batch([5, 0, 3])
    with torch.device("meta"), Watch() as watch:
        if head != "frequency":
            backward(model, batch)
            assert watch.permutations > 0
        predictions = predict(model, batch)
    assert list(watch.devices) == ["cpu"], watch.devices
    assert len(predictions[0].boxes) > 0


@pytest.mark.parametrize("method", ["reweighting", "resampling", "logit_adjustment"])
def test_no_debiasing_method_makes_a_tensor_on_the_default_device(method):
    config = tiny.config(HEADS["motifs"], "predcls", {f"{HEAD}.DEBIAS.METHOD": method})
    counts = [*range(len(VOCABULARY.predicates))]
    model, batch = build_model(config, VOCABULARY, predicate_counts=counts), random_batch([5, 0, 3])
    with torch.device("meta"), Watch() as watch:
        backward(model, batch)
        predict(model, batch)
    assert list(watch.devices) == ["cpu"], watch.devices


@pytest.mark.parametrize("counts", [[4, 6], [0], [1], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("protocol", ["detector", "sgdet"])
def test_every_trained_tensor_gets_a_finite_gradient(protocol, counts):
    model = make("vctree", protocol)
    assert all(loss.isfinite() for loss in backward(model, random_batch(counts)).values())
    for name, tensor in model.named_parameters():
        assert (tensor.grad is not None and tensor.grad.isfinite().all()) == tensor.requires_grad, (
            name
        )
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_batch_mates_do_not_change_detections_or_their_graph():
    model, batch = make("causal", "sgdet"), random_batch([6, 0])
    first = Batch(batch.pixels[:1], batch.sizes[:1], batch.annotations[:1], batch.seeds[:1])
    alone, together = predict(model, first)[0], predict(model, batch)[0]
    assert len(alone.pairs) and torch.equal(alone.labels, together.labels)
    torch.testing.assert_close(by_pair(alone), by_pair(together), atol=1e-4, rtol=0)


def by_pair(prediction):
    return prediction.probabilities[(prediction.pairs @ torch.tensor([1000, 1])).argsort()]


@pytest.mark.parametrize("head", HEADS)
def test_no_detection_is_an_empty_graph(head):
    model = make(head, "sgdet", {"MODEL.ROI_HEADS.SCORE_THRESH": 1})
    (prediction,) = predict(model, random_batch([3]))
    graph = prediction.to_graph("empty", VOCABULARY, top=100)
    assert (len(graph.boxes), len(graph.pairs)) == (0, 0)


@pytest.mark.parametrize("protocol", ["sgcls", "sgdet"])
def test_true_labels_do_not_reach_a_prediction(protocol):
    model, batch = make("causal", protocol), random_batch([6])
    (truth,) = batch.annotations
    scrambled = replace(batch, annotations=(replace(truth, labels=truth.labels.flip(0)),))
    assert torch.equal(
        predict(model, batch)[0].probabilities, predict(model, scrambled)[0].probabilities
    )


def calls(module):
    rows = []
    module.register_forward_hook(lambda _module, _inputs, output: rows.append(output))
    return rows


@pytest.mark.parametrize("protocol", ["predcls", "sgcls"])
def test_given_boxes_need_no_rpn(protocol):
    model = make("causal", protocol)
    proposed = calls(model.detector.rpn)
    assert all(
        not name.endswith(("objectness", "box_reg")) for name in backward(model, random_batch([4]))
    )
    predict(model, random_batch([4]))
    assert not proposed


@pytest.mark.parametrize("head", ["motifs", "imp"])
def test_union_features_come_in_chunks_at_test_time_and_at_once_in_training(head):
    model = make(head, "predcls", {"TEST.RELATION.PAIRS_PER_CHUNK": 8})
    unions = calls(model.union_features)
    predict(model, random_batch([5]))
    backward(model, random_batch([5, 4]))
    assert [len(rows) for rows in unions] == [8, 8, 4, 20 + 12]


@pytest.mark.parametrize("effect", ["TDE", "NIE", "TE"])
@pytest.mark.parametrize("separate", [False, True])
def test_sum_fusion_skips_the_union_features_that_cancel(effect, separate):
    """The short form equals the difference of two whole answers, which the gate's path computes."""
    settings = {EFFECT: effect, f"{HEAD}.CAUSAL.SEPARATE_SPATIAL": separate}
    model, whole = (
        make("causal", "sgcls", settings | {f"{HEAD}.CAUSAL.FUSION_TYPE": fusion})
        for fusion in ("sum", "gate")
    )
    torch.nn.init.normal_(model.head.frequency_bias.table)
    torch.nn.init.normal_(model.head.context.decoder.classify.weight, std=3)
    backward(model, random_batch([5, 4], seed=1))
    whole.load_state_dict(model.state_dict(), strict=False)
    whole.head._fuse = lambda context, context_logits, others: context_logits + others
    unions = calls(model.union_features)

    short, long = (by_pair(predict(each, random_batch([5]))[0]) for each in (model, whole))

    assert not unions and Feature.UNION in model.head.needs(training=True)
    assert short.std() > 1e-3
    torch.testing.assert_close(short, long, atol=1e-5, rtol=0)


def test_an_effect_needs_trained_means():
    model = make("causal", "predcls")
    with pytest.raises(CheckpointError, match="TDE needs the mean features"):
        model.head.check_ready()
    backward(model, random_batch([4]))
    model.head.check_ready()


def test_the_fallback_gets_maps_that_it_need_not_copy_for_each_chunk(monkeypatch):
    calls, pool = [], torchvision.ops.roi_align
    monkeypatch.setattr("sgg.ops.roi_align.use_native", lambda device: False)
    monkeypatch.setattr(
        torchvision.ops, "roi_align", lambda *given: calls.append(given[0]) or pool(*given)
    )
    predict(make("motifs", "predcls", {"TEST.RELATION.PAIRS_PER_CHUNK": 4}), random_batch([5]))
    assert all(maps.is_contiguous() for maps in calls)
    assert len(calls) > 10 and len({maps.data_ptr() for maps in calls}) == 2  # one for each level


def one_step(model, device, dtype):
    precision = Precision.resolve(dtype, device)
    optimizer = build_optimizer(to_device(model, device).train(), tiny.config().SOLVER)
    outcome = TrainStep(model, optimizer, precision, DistContext(), clip=5)(
        [random_batch([5, 0, 4]).to(device)], 1e-3
    )
    with precision.autocast():
        assert predict(model, random_batch([5]).to(device))[0].is_finite()
    return outcome.losses


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", "bfloat16"),
        *(
            pytest.param("cuda", d, marks=pytest.mark.cuda)
            for d in ("float32", "float16", "bfloat16")
        ),
    ],
)
@pytest.mark.parametrize("protocol", tiny.PROTOCOLS)
def test_a_training_step_is_near_that_of_float32_on_the_cpu(protocol, device, dtype):
    calm = {f"{HEAD}.CONTEXT_DROPOUT_RATE": 0, f"{HEAD}.CAUSAL.FUSION_TYPE": "sum"}
    expected = one_step(make("gated", protocol, calm), torch.device("cpu"), "float32")
    losses = one_step(make("gated", protocol, calm), torch.device(device), dtype)
    assert losses.keys() == expected.keys()
    # Rounding reorders an untrained RPN's proposals, so only given boxes repeat closely.
    limit = {"abs": 0.1} if protocol in ("predcls", "sgcls") else {"abs": 1.0}
    assert losses == pytest.approx(expected, **limit)
