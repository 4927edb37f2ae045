"""Scene-graph detection: an image goes in, a graph of objects and relations comes out."""

import ast
import importlib
import sys
from typing import TYPE_CHECKING, Any


def _lazy_imports(module: str) -> tuple[Any, Any, list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for the imports under a module's `if`.

    Each name is imported on first use, so that reading and scoring graphs never load torch.
    """
    loader: Any = sys.modules[module].__loader__
    (block,) = (n for n in ast.parse(loader.get_source(module)).body if isinstance(n, ast.If))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    homes = {alias.name: str(node.module) for node in imports for alias in node.names}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    return get, lambda: sorted(homes), sorted(homes)


if TYPE_CHECKING:
    from sgg.evaluation.api import score as score
    from sgg.formats.api import read as read
    from sgg.formats.api import write as write
    from sgg.inference.predictor import load as load
    from sgg.query.api import search as search
    from sgg.query.index import open_index as open_index
    from sgg.structures.errors import SggError as SggError
    from sgg.structures.events import events_of as events_of
    from sgg.structures.graph import SceneGraph as SceneGraph
    from sgg.visualize.drawing import draw as draw
else:
    __getattr__, __dir__, __all__ = _lazy_imports(__name__)
