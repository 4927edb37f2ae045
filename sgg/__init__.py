"""Scene-graph detection: a photo goes in, a graph of objects and relations comes out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgg.evaluation.api import score as score
    from sgg.formats.api import read as read
    from sgg.formats.api import write as write
    from sgg.inference.predictor import load as load
    from sgg.structures.errors import SggError as SggError
    from sgg.structures.graph import SceneGraph as SceneGraph
    from sgg.visualize.drawing import draw as draw

# Imported on first use, so that reading and scoring graph files never pay for torch.
_HOMES = {
    "SceneGraph": "sgg.structures.graph",
    "SggError": "sgg.structures.errors",
    "draw": "sgg.visualize.drawing",
    "load": "sgg.inference.predictor",
    "read": "sgg.formats.api",
    "score": "sgg.evaluation.api",
    "write": "sgg.formats.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sgg' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
