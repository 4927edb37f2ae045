"""Progress lines and the time left, by a clock that the tests move."""

import logging
import re
from itertools import pairwise

import pytest

from sgg.engine import logger
from sgg.engine.logger import TimeLeft
from sgg.engine.step import TrainStep
from sgg.models.relation.model import RelationModel
from tests import tiny


class Clock(logging.Handler):
    """Stands in for the `time` module, and notes when each line of the log came."""

    def __init__(self):
        super().__init__()
        self.now, self.lines = 0.0, []

    def monotonic(self):
        return self.now

    def emit(self, record):
        self.lines.append((self.now, record.getMessage()))


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(logger, "time", clock)
    logging.getLogger("sgg").addHandler(clock)
    yield clock
    logging.getLogger("sgg").removeHandler(clock)


def make_last(patch, clock, owner, name, seconds):
    method, seconds = getattr(owner, name), iter(seconds)

    def timed(*arguments, **options):
        clock.now += next(seconds)
        return method(*arguments, **options)

    patch.setattr(owner, name, timed)


def after(left, *seconds, first=1):
    for step, each in enumerate(seconds, first):
        left.note_step(step, each)
    return left.seconds()


def test_the_time_left_follows_recent_steps():
    assert after(TimeLeft(1000), *[9.0] * 100, *[1.0] * 100) == 800


def test_a_slow_first_step_is_not_extrapolated():
    assert after(TimeLeft(100), 60.0, 1.0, 1.0) == 97


def test_validations_to_come_are_guessed_and_then_measured():
    left = TimeLeft(100, val_period=25, val_steps=5)
    assert after(left, *[1.0] * 25) == 75 + 4 * 5
    left.note_validation(30.0)
    assert after(left, 1.0, first=26) == 74 + 3 * 30


def test_only_the_first_validation_fills_the_cache():
    left = TimeLeft(100, filled=10, val_period=25, val_steps=2)
    assert after(left, *[10.0] * 4) == 60 and left.is_filling
    assert after(left, *[10.0] * 6, *[1.0] * 15, first=5) == 75 + 20 + 3 * 2
    left.note_validation(20.0)
    assert after(left, 1.0, first=26) == 74 + 3 * 2 and not left.is_filling


def test_a_run_within_one_epoch_is_timed_to_its_end():
    left = TimeLeft(8, filled=10)
    assert after(left, 10.0, 10.0) == 60 and not left.is_filling


def test_a_log_is_never_silent_for_long(scenes, detector, clock, monkeypatch, tmp_path):
    make_last(monkeypatch, clock, TrainStep, "__call__", [8] * 12)
    make_last(monkeypatch, clock, RelationModel, "predict", [9] * 50)
    periods = {"SOLVER.MAX_ITER": 12, "SOLVER.VAL_PERIOD": 6, "SOLVER.LOG_PERIOD": 100}
    slow = {"TEST.IMS_PER_BATCH": 1, "SOLVER.PRE_VAL": False}
    assert tiny.train(tmp_path, scenes, detector, "sgcls", periods, slow, test=True) == 0
    times, lines = zip(*clock.lines, strict=True)
    assert max(later - earlier for earlier, later in pairwise(times)) <= 30
    said = "\n".join(lines)
    assert re.search(r"step 1/12, loss \S+, too early", said)
    assert re.search(r"step 9/12, loss \S+, about 0:00:51 left", said)  # 3 steps and a validation
    assert "Validating: 1/3 images" in said and "Testing: 4/5 images, about 0:00:09 left" in said
    rows = tiny.records(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows if row["phase"] == "train"] == [12]


def test_the_first_epoch_says_that_it_fills_the_cache(
    scenes, detector, clock, monkeypatch, tmp_path
):
    make_last(monkeypatch, clock, TrainStep, "__call__", [10] * 5 + [1] * 7)
    cached = {"CACHE.DIR": tmp_path / "cache", "INPUT.BRIGHTNESS": 0, "INPUT.CONTRAST": 0}
    steps = {"SOLVER.MAX_ITER": 12, "SOLVER.LOG_PERIOD": 4, "SOLVER.TO_VAL": False}
    assert tiny.train(tmp_path / "run", scenes, detector, "sgcls", cached, steps) == 0
    said = (tmp_path / "run/log.txt").read_text()
    etas = re.findall(r"eta: (\S+)  iter: (\d+)  loss: ", said)
    assert etas == [("0:00:10", "4"), ("0:00:04", "8"), ("0:00:00", "12")]
    assert re.search(r"step 4/12, .* 0:00:10 left of the first epoch, which fills", said)
