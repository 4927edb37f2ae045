"""Opening the libraries built from csrc/, binding their functions, and reporting which loaded."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sgg.native import sources

logger = logging.getLogger(__name__)

Backend = Literal["cpu", "cuda"]
Kernel = Callable[..., None]

FOLDER = Path(__file__).resolve().parent

_COMPILER = {"cpu": "a C++17 compiler (g++ or clang++)", "cuda": "the CUDA toolkit (nvcc)"}
_FALLBACK = {"cpu": "The slower reference ops are used", "cuda": "torchvision's CUDA ops are used"}


class KernelError(RuntimeError):
    """A kernel could not run: memory ran out, or a CUDA launch failed."""


@dataclass(frozen=True)
class Library:
    """A loaded library's `handle`, or else the `problem`: its cause and how to fix it."""

    handle: ctypes.CDLL | None = None
    problem: str | None = None

    def describe(self, if_loaded: str) -> str:
        return f"not loaded: {self.problem}" if self.problem else if_loaded


@cache
def load(backend: Backend) -> Library:
    """Open a library, once for the process. This neither raises nor logs."""
    path = FOLDER / sources.library_name(backend)
    try:
        return Library(handle=_open(path, backend))
    except OSError as error:
        hint = f"To get the kernels, {_way_to_build(backend)}."
        return Library(problem=f"{error}. {_FALLBACK[backend]}. {hint}")


def available(backend: Backend = "cpu") -> bool:
    """Return whether a library is loaded. If not, the first call logs why."""
    if load(backend).handle is None:
        _warn_once(backend)
        return False
    return True


def bind(name: str, argument_types: Sequence[Any], backend: Backend = "cpu") -> Kernel:
    """Return a function that a library exports. The GIL is released while it runs.

    Args:
        name: its name in C, where it returns null or an error message (see csrc/export.h).
        argument_types: the ctypes type of each argument.
        backend: the library.

    Raises:
        KernelError: the library is not `available`. The returned function raises it too, with the
            kernel's message.
    """
    library = load(backend)
    if library.handle is None:
        raise KernelError(f"{name} is not available: {library.problem}")
    function = library.handle[name]
    function.argtypes = argument_types
    function.restype = ctypes.c_char_p

    def call(*arguments: object) -> None:
        if (message := function(*arguments)) is not None:
            raise KernelError(f"{name}: {message.decode()}")

    return call


def _way_to_build(backend: Backend) -> str:
    if not sources.BUILD_HERE:
        return "install sgg under WSL, as they do not build on Windows itself"
    step = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in a clone of sgg"
    if sources.are_present():
        step = "the `dev` extra, and run `python setup.py build_ext --inplace` in the checkout"
    return f"have {_COMPILER[backend]} and {step}"


def _open(path: Path, backend: Backend) -> ctypes.CDLL:
    if not path.is_file():
        raise OSError(f"{path} was not built")
    handle = ctypes.CDLL(str(path))
    # A wheel's library was built with its Python files, but a checkout's outlives a `git pull`,
    # and calling a function whose arguments have changed would corrupt memory.
    if sources.are_present() and _built_digest(handle) != sources.digest(backend):
        raise OSError(f"{path} is stale: csrc/ has changed since it was built")
    return handle


def _built_digest(handle: ctypes.CDLL) -> int | None:
    if not hasattr(handle, "sgg_source_digest"):
        return None
    handle.sgg_source_digest.restype = ctypes.c_uint64
    return handle.sgg_source_digest()


@cache
def _warn_once(backend: Backend) -> None:
    logger.warning("No native %s kernels: %s", backend.upper(), load(backend).problem)


class Status(NamedTuple):
    """One line on each library: that it is loaded, or why not and what to do."""

    cpu: str
    cuda: str
    instructions: str | None  # the vector instructions that the CPU kernels chose

    def __str__(self) -> str:
        return f"CPU kernels: {self.cpu}\nCUDA kernels: {self.cuda}"


def status() -> Status:
    """Open both libraries and return how that went. No GPU is touched."""
    cpu, cuda, instructions = load("cpu"), load("cuda"), None
    if cpu.handle is not None:
        cpu.handle.sgg_instructions.restype = ctypes.c_char_p
        instructions = cpu.handle.sgg_instructions().decode()
    on_cpu = f"native ({instructions})"
    on_cuda = "native (checked against the reference versions on first use)"
    return Status(cpu.describe(on_cpu), cuda.describe(on_cuda), instructions)
