import pytest
import torch

from sgg.ops import dispatch
from tests.models.detectors.conftest import hub_options, open_vocab_options  # noqa: F401
from tests.tasks.reid.conftest import market, no_plots  # noqa: F401


@pytest.fixture(params=["kernels", "fallback"])
def gpu(request, monkeypatch):
    """The GPU, once with the native kernels and once with torchvision's ops."""
    device = torch.device("cuda:0")
    if request.param == "fallback":
        monkeypatch.setattr(dispatch, "_passes_self_check", lambda device: False)
    elif not dispatch.native.available("cuda"):
        pytest.skip("needs nvcc")
    assert dispatch.use_native(device) == (request.param == "kernels")
    return device


@pytest.fixture
def counting():
    """Gives the simulated GPU's context that counts ops and waits."""
    from tests.gpu import simulator

    if not simulator.is_installed():
        pytest.skip("needs the simulated GPU")
    return simulator.counting
