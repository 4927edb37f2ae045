import pytest

from sgg.config.build.model import build_model
from sgg.config.load import make_config, read_config_file
from sgg.data.synthetic import VOCABULARY
from sgg.engine.solver import Schedule, build_optimizer
from tests import tiny
from tests.reference.recorded import CONFIG


def published(**settings):
    changes = {f"SOLVER.{key.replace('__', '.')}": value for key, value in settings.items()}
    return make_config(read_config_file(CONFIG), {"SOLVER.IMS_PER_BATCH": 12}, changes).SOLVER


def test_the_published_plateau_schedule():
    schedule = Schedule(published(), lag=1)
    assert [schedule.lr(step) for step in (1, 2, 200)] == pytest.approx(
        [0.012216, 0.012216, 0.054984]
    )
    rates = []
    for score in (0.60, 0.62, 0.6205, 0.61, 0.65, 0.64, 0.64, 0.64, 0.64):
        assert not schedule.is_exhausted
        schedule.observe(score)
        rates.append(schedule.lr(1000))
    assert rates[:8] == pytest.approx([0.12] * 3 + [0.012] * 3 + [0.0012] * 2)
    assert schedule.is_exhausted


def test_a_detector_reaches_a_milestone_one_step_sooner():
    solver = published(SCHEDULE__TYPE="WarmupMultiStepLR")
    for lag, expected in ((1, [0.12, 0.12, 0.012]), (0, [0.12, 0.012, 0.012])):
        assert [Schedule(solver, lag=lag).lr(s) for s in (9999, 10_000, 10_001)] == pytest.approx(
            expected
        )


def test_reductions_are_inferred_from_the_originals_saved_lr():
    schedule = Schedule(published(), lag=1)
    schedule.infer_reductions(26_000, 0.0012)
    assert schedule.lr(26_001) == pytest.approx(0.0012)


def test_the_frequency_table_counts_as_a_bias():
    model = build_model(tiny.config("predcls"), VOCABULARY)
    weights, biases = build_optimizer(model, published(BIAS_LR_FACTOR=2.0)).param_groups
    assert any(tensor is model.head.frequency_bias.table for tensor in biases["params"])
    assert any(tensor is model.head.context.position[1].weight for tensor in weights["params"])
    assert [(g["lr_factor"], g["weight_decay"]) for g in (weights, biases)] == [(1, 1e-4), (2, 0)]
