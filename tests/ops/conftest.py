import ctypes
import shutil

import pytest
import torch

from sgg import native
from sgg.native import library
from sgg.ops import dispatch
from sgg.ops.kernels import launch, nms


@pytest.fixture(
    params=["cpu", "cuda code on the cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def kernel_device(request, monkeypatch):
    """A device on which one of the three forms of the kernels is sure to serve."""
    if request.param == "cuda code on the cpu":

        def as_cuda(name):
            kernel = native.bind(f"{name}_as_cuda", [ctypes.c_void_p])
            return lambda problem, threads: kernel(problem)

        monkeypatch.setattr(launch, "_on_cpu", as_cuda)
    device = torch.device("cuda:0" if request.param == "cuda" else "cpu")
    if device.type == "cuda" and not native.available("cuda"):
        pytest.skip("needs nvcc")
    assert dispatch.use_native(device)
    return device


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def reload_kernels(monkeypatch, tmp_path):
    """Returns a function that loads a fresh copy of the CPU library, or leaves no library."""
    built = library.FOLDER / library.sources.library_name("cpu")

    def forget():
        for cached in library.load, library._warn_once, launch._on_cpu, nms._kernel:
            cached.cache_clear()

    def reload(*, present):
        if present:
            shutil.copy(built, tmp_path)
        monkeypatch.setattr(library, "FOLDER", tmp_path)
        forget()

    yield reload
    forget()
