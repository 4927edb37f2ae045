"""Training, validation, testing and predicting all run the layers of `optimize_for_cpu`."""

import pytest
import torch
from torch import nn

import sgg.plugins
from sgg.cli.main import main
from sgg.models import optimize
from sgg.models.layers.common import Conv2d
from tests import tiny
from tests.inference.stand_ins import picture
from tests.plugins.fixtures import forgetting_plugins  # noqa: F401

VALIDATED = {"SOLVER.MAX_ITER": 2, "SOLVER.VAL_PERIOD": 1}


@pytest.fixture
def plain_calls(monkeypatch):
    """Lists the layers that ran their plain `forward` where a fast one could have run."""
    calls = []

    def watch(cls, may_be_plain):
        plain = cls.forward

        def forward(layer, inputs, **options):
            if not may_be_plain(layer, inputs):
                calls.append(layer)
            return plain(layer, inputs, **options)

        monkeypatch.setitem(optimize._FAST_FORWARDS, forward, optimize._FAST_FORWARDS[plain])
        monkeypatch.setattr(cls, "forward", forward)

    watch(nn.Linear, lambda *_: False)
    watch(nn.LSTM, lambda layer, packed: 4 * len(packed.data) > layer.input_size)
    watch(Conv2d, lambda layer, _: torch.is_grad_enabled() and layer.weight.requires_grad)
    return calls


def test_the_watch_sees_a_model_that_is_not_optimised(plain_calls):
    Conv2d(1, 1, 1).requires_grad_(False)(torch.ones(1, 1, 1, 1))
    nn.Linear(1, 1)(torch.ones(1))
    assert len(plain_calls) == 2


@pytest.mark.usefixtures("forgetting_plugins")
@pytest.mark.parametrize("head", ["MotifPredictor", "ProductHead"])
def test_a_relation_model_on_every_path(scenes, detector, tmp_path, plain_calls, head):
    sgg.plugins.load_plugin(str(tiny.ROOT / "examples/product_head.py"))
    settings = VALIDATED | {f"{tiny.HEAD}.PREDICTOR": head}
    assert tiny.train(tmp_path, scenes, detector, "sgcls", settings, test=True) == 0
    assert "Validation" in (tmp_path / "log.txt").read_text("utf-8")
    assert main(["test", "--model", str(tmp_path), "--out", str(tmp_path / "again")]) == 0
    assert len(sgg.load(tmp_path).predict(picture(), [[0, 0, 20, 20], [9, 9, 40, 40]]).pairs) == 2
    assert plain_calls == []


def test_a_detector_with_frozen_stages(scenes, tmp_path, plain_calls):
    frozen = {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 2}
    assert tiny.train(tmp_path, scenes, "detector", VALIDATED, frozen) == 0
    assert plain_calls == []
