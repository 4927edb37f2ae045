import ctypes
import shutil
import subprocess
import sys

import pytest

from sgg import native
from sgg.native import library, sources

needs_nvcc = pytest.mark.skipif(sources.find_nvcc() is None, reason="needs nvcc")
load_afresh = library.load.__wrapped__


def test_the_cpu_library_is_in_use():
    status = native.status()
    assert library.load("cpu").problem is None
    assert f"CPU kernels: native ({status.instructions})" in str(status)


@needs_nvcc
def test_the_cuda_library_is_built_where_nvcc_is_present():
    assert native.status().cuda.startswith("native")


@needs_nvcc
def test_a_failed_cuda_launch_is_raised():
    kernel = native.bind("sgg_nms", [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p], "cuda")
    one_box = (ctypes.c_int64 * 5)(0, 0, 0, 1, 0)
    no_such_device = 10_000
    with pytest.raises(native.KernelError, match=r"sgg_nms: \w+"):
        kernel(one_box, no_such_device, None)


def test_loading_does_not_import_torch():
    code = "import sys, sgg.native as n; assert n.available() and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=sources.CSRC.parent)


@pytest.mark.parametrize("changed", ["box.h", "cpu/nms.cpp", "cpu/new.cpp"])
def test_a_library_built_from_other_sources_is_refused(monkeypatch, tmp_path, changed):
    monkeypatch.setattr(sources, "CSRC", shutil.copytree(sources.CSRC, tmp_path / "csrc"))
    assert load_afresh("cpu").problem is None
    with (sources.CSRC / changed).open("a") as file:
        file.write("\n")
    stale = load_afresh("cpu")
    assert stale.handle is None
    assert "stale" in stale.problem
    assert "build_ext --inplace" in stale.problem


def test_an_installed_library_needs_no_sources(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "CSRC", tmp_path / "csrc")
    assert load_afresh("cpu").handle is not None


def test_a_damaged_library_is_reported_with_its_cure(monkeypatch, tmp_path):
    damaged = tmp_path / sources.library_name("cpu")
    damaged.write_text("not a library")
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    monkeypatch.setattr(library, "load", load_afresh)
    with pytest.raises(native.KernelError, match=r"libsgg\.cpu\.so.*C\+\+17 compiler"):
        native.bind("sgg_nms", [])
