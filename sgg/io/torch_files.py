"""Reading `torch.save` files and NumPy pickles without running code from them."""

import pickle
import re
import sys
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sgg.io.diagnosis import explain_content, require_accessible
from sgg.io.guard import note_input
from sgg.structures.errors import CheckpointError, explain_failure

_NUMPY_BUILDERS: dict[str, Any] = {
    f"numpy.{core}.multiarray.{builder.__name__}": builder
    for core in ("core", "_core")
    for builder in (np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0])
    if callable(builder)
}
_NUMPY_TYPES = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhilqefd"}]
# Windows cannot replace or delete a mapped file, as a run does to the checkpoint it resumed from.
_MAY_MAP = sys.platform != "win32"


def load_torch_file(path: Path, stand_ins: Sequence[tuple[Any, str]] = ()) -> Any:
    """Return the content of a `torch.save` file, old or new, with its tensors on the CPU.

    Each of `stand_ins` is a harmless class, and the pickled class name that it replaces.
    """
    import torch

    builders = [(builder, name) for name, builder in _NUMPY_BUILDERS.items()]
    allowed: list[Any] = [*builders, *_NUMPY_TYPES, Counter, defaultdict, *stand_ins]
    with _explained(path), torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        mapped = _MAY_MAP and zipfile.is_zipfile(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def check_sums(path: Path) -> None:
    """Verify the archive's checksums, which `torch.load` ignores."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise CheckpointError(
                f"{path}: is damaged, as its checksums do not match. Copy or download it again."
            )


def load_array_pickle(path: Path) -> Any:
    """Return the content of a Python 2 or 3 pickle of NumPy arrays in plain containers."""
    with _explained(path), path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        from_buffer = np.empty(0).__reduce_ex__(5)[0]
        allowed = {
            **_NUMPY_BUILDERS,
            "numpy.core.numeric._frombuffer": from_buffer,
            "numpy._core.numeric._frombuffer": from_buffer,
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": str.encode,  # how Python 3 writes bytes in protocol 2
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")  # as torch words it
        return allowed[f"{module}.{name}"]


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn a failure to load `path` into a `CheckpointError` with its cause and a hint."""
    require_accessible(path, CheckpointError)
    if not path.is_file():
        raise CheckpointError(f"{path}: there is no such file. Check the path.")
    note_input(path)
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # a damaged file fails in whichever parser meets it first
        if isinstance(error, PermissionError):
            raise CheckpointError(explain_failure(error, path)) from error
        if cause := explain_content(path):
            raise CheckpointError(f"{path}: {cause}") from error
        if refused := re.search(r"\bGLOBAL (\S+)", str(error)):
            raise CheckpointError(
                f"{path}: is damaged, or holds a Python object ({refused[1]}) whose loading could "
                "run code. If you trust the file, open it where it was made and save its tensors "
                "alone."
            ) from error
        raise CheckpointError(
            f"{path}: is truncated or damaged, or is not a file of tensors "
            f"({path.stat().st_size:,} bytes). Copy or download it again."
        ) from error
