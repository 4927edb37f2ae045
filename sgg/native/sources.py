"""The libraries' source files. setup.py runs this file, so it imports nothing of `sgg`."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

CSRC = Path(__file__).resolve().parents[2] / "csrc"
# They need GCC's vector extensions and POSIX threads, and MSVC has neither.
BUILD_HERE = sys.platform != "win32"


def library_name(backend: str) -> str:
    """Return a library's file name. Its second dot keeps it from being listed as a module."""
    return f"libsgg.{backend}.so"


def are_present() -> bool:
    """Return whether the sources are here, as in a checkout or an sdist but not a wheel."""
    return (CSRC / "source_digest.cpp").is_file()


def files(backend: str) -> list[Path]:
    """Return the shared sources and headers, and those of `backend` ("cpu" or "cuda")."""
    found = [*CSRC.glob("[!.]*"), *(CSRC / backend).glob("[!.]*")]
    return sorted(path for path in found if path.suffix in {".h", ".cpp", ".cu"})


def digest(backend: str) -> int:
    """Return a 64-bit hash of the sources. Each library holds the hash that it was built from."""
    summary = hashlib.blake2b(digest_size=8)
    for path in files(backend):
        summary.update(path.name.encode() + b"\0" + path.read_bytes())
    return int.from_bytes(summary.digest())


def find_nvcc() -> str | None:
    """Return the CUDA compiler: under $CUDA_HOME if set, else on the path or in /usr/local."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
