"""`sgg env`: show the versions, devices and kernels that a bug report needs."""

import argparse
import os
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from tabulate import tabulate

from sgg.formats.catalog import vg_folder
from sgg.io.cache import cache_folder
from sgg.native.library import status

_PACKAGES = ("torch", "torchvision", "transformers", "timm", "numpy", "pillow")
# The package that shows whether an extra is installed.
_EXTRAS = {
    "export": "onnxscript",
    "heic": "pillow-heif",
    "onnx": "onnxruntime",
    "tensorboard": "tensorboard",
    "video": "av",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the command has no arguments."""


def run(args: argparse.Namespace) -> int:
    kernels = status()
    rows = [
        ("sgg", f"{version('sgg')} in {Path(__file__).parents[1]}"),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        *((name, _version(name)) for name in _PACKAGES),
        *((f"Extra `{extra}`", _version(package)) for extra, package in _EXTRAS.items()),
        ("CPU", f"{os.cpu_count()} cores, of which torch uses {torch.get_num_threads()}"),
        *_gpus(),
        ("CPU kernels", kernels.cpu),
        ("CUDA kernels", kernels.cuda),
        ("Visual Genome", vg_folder().absolute()),
        ("Cache", cache_folder()),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    return 0


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _gpus() -> list[tuple[str, str]]:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    rows = [("GPUs", f"{torch.cuda.device_count()}; torch was built for {build}")]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts = f"{gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
        rows.append((f"cuda:{index}", f"{gpu.name}, {facts}"))
    if torch.backends.mps.is_available():
        rows.append(("mps", "available, and used only when named as the device"))
    return rows
