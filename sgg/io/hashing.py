"""SHA-256 digests of bytes, files, JSON, tensors and source code, and the stamp of a file.

Digests name stored folders and identify stopped runs, so their values must never change.
"""

import ast
import hashlib
import sys
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from sgg.structures.errors import DataError
from sgg.structures.registry import is_plugged_in

Stamp = tuple[int, int, int] | None

_ROOT = Path(__file__).parents[2]
_INSTALLED = ("site-packages", "dist-packages")


def stamp(path: Path | str) -> Stamp:
    """Return a value that changes when the file, or a folder's list of files, does."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    # The ctime also moves when a copy brings its old mtime along.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def portable_stamp(path: Path | None) -> str:
    """Return the part of `stamp` that survives moving a file, as text. No file gives ""."""
    found = stamp(path) if path else None
    return f"{found[0]} {found[1]}" if found else ""


def bytes_digest(chunks: Iterable[Any]) -> str:
    """Return the hex digest of buffers, such as bytes and contiguous arrays, joined end to end."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def text_digest(text: str, errors: str = "strict") -> str:
    """Return the hex digest of text in UTF-8. `errors` is as in `str.encode`."""
    return bytes_digest([text.encode(errors=errors)])


def json_digest(value: object) -> str:
    """Return the hex digest of a value's JSON, with sorted keys."""
    return bytes_digest([msgspec.json.encode(value, order="sorted")])


def file_digest(path: Path, suffix: bytes = b"") -> str:
    """Return the hex digest of a file's content, followed by `suffix`.

    Raises:
        DataError: if the file cannot be read.
    """
    try:
        with path.open("rb") as file:
            return bytes_digest(chain(iter(lambda: file.read(1 << 20), b""), [suffix]))
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check the file.") from error


def tensor_digest(parts: Iterable[object]) -> str:
    """Return the hex digest of tensors, with their types and shapes, and of other values' repr."""
    import torch

    def chunks() -> Iterator[Any]:
        for part in parts:
            if isinstance(part, torch.Tensor):
                yield repr((part.dtype, part.shape)).encode()
                flat = part.cpu().contiguous().as_strided([part.numel()], [1])
                yield flat.view(torch.uint8).numpy()
            else:
                yield repr(part).encode()

    return bytes_digest(chunks())


@cache  # the files may be edited while the code that was loaded from them still runs
def source_digests(*packages: str) -> dict[str, str]:
    """Return a digest of each module of these packages of sgg, by the module's name.

    Comments and layout do not count. Neither do `__init__` files, which only list modules.
    """
    digests = {}
    for package in packages:
        for file in sorted(_ROOT.joinpath("sgg", *package.split(".")).rglob("[a-z]*.py")):
            name = ".".join(file.relative_to(_ROOT).with_suffix("").parts)
            digests[name] = text_digest(ast.unparse(ast.parse(file.read_bytes())))[:12]
    return digests


@cache  # the files may be edited while the code that was loaded from them still runs
def code_digest(cls: type) -> str:
    """Return a digest of a plug-in class's code, without its comments and layout.

    It covers the class, its plug-in bases, and what their files import of the user's own modules.
    """
    code: dict[Path, str] = {}
    for base in filter(_is_plugin_subclass, cls.__mro__):
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if file is None or not Path(file).is_file():
            return uuid.uuid4().hex  # a notebook's class has no source, so it never matches
        path = Path(file).absolute()
        depth = base.__module__.count(".") + (path.stem == "__init__")
        _collect(path, path.parents[depth], code)
    return text_digest(ascii(sorted(code.values())))


def _is_plugin_subclass(cls: type) -> bool:
    return is_plugged_in(cls) and not all(map(is_plugged_in, cls.__mro__))


def _collect(file: Path, root: Path, code: dict[Path, str]) -> None:
    """Add a file and its imports to `code`. Its absolute imports start from `root`."""
    if file in code:
        return
    source = file.read_bytes()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled module
        code[file] = source.hex()
        return
    code[file] = ast.unparse(tree)  # without comments and layout
    package = file.relative_to(root).parts[0]
    for imported in _imported_files(tree, file, root):
        top = imported.relative_to(root).parts[0]
        if top == package or (top != "sgg" and root.name not in _INSTALLED):
            _collect(imported, root, code)


def _imported_files(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_file(root.joinpath(*alias.name.split(".")))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            start = file.parents[node.level - 1] if node.level else root
            module = start.joinpath(*(node.module or "").split("."))
            for alias in node.names if root in module.parents else ():
                yield from _module_file(module / alias.name) or _module_file(module)


def _module_file(module: Path) -> list[Path]:
    return [file for file in (module / "__init__.py", Path(f"{module}.py")) if file.is_file()][:1]
