"""A digest of a plug-in's code, so that nothing made by its earlier versions is used again."""

import ast
import hashlib
import sys
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from sgg.structures.registry import is_plugged_in

_INSTALLED = ("site-packages", "dist-packages")


@cache  # the files may be edited while the code that was loaded from them still runs
def code_digest(part: type) -> str:
    """Cover a class, its plug-in bases, and what their files import of the user's own modules."""
    code: dict[Path, str] = {}
    for base in filter(_is_a_plugins_part, part.__mro__):
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if file is None or not Path(file).is_file():
            return uuid.uuid4().hex  # a notebook's class is like no other
        path = Path(file).absolute()
        depth = base.__module__.count(".") + (path.stem == "__init__")
        _collect(path, path.parents[depth], code)
    return hashlib.sha256(ascii(sorted(code.values())).encode()).hexdigest()


def _is_a_plugins_part(kind: type) -> bool:
    return is_plugged_in(kind) and not all(map(is_plugged_in, kind.__mro__))


def _collect(file: Path, root: Path, code: dict[Path, str]) -> None:
    """`root` is the folder that the file's absolute imports start from."""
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
