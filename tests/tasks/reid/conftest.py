import pytest

from sgg.engine.logger import TrainLogger
from tests.tasks.reid import people


@pytest.fixture(scope="session")
def market(tmp_path_factory):
    return people.write_market(tmp_path_factory.mktemp("people") / "market")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(TrainLogger, "plot", lambda _: None)  # it takes longer than these runs
