"""All that a plug-in imports from sgg, and the way to load one from Python."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgg.config.build.detector import DETECTORS as DETECTORS
    from sgg.config.build.heads import HEADS as HEADS
    from sgg.debias import DEBIAS_METHODS as DEBIAS_METHODS
    from sgg.debias import Debias as Debias
    from sgg.debias import DebiasSetup as DebiasSetup
    from sgg.debias import TrainingImage as TrainingImage
    from sgg.evaluation.matching import Matches as Matches
    from sgg.evaluation.metrics import METRICS as METRICS
    from sgg.evaluation.metrics import Metric as Metric
    from sgg.evaluation.plugin_options import set_options as set_options
    from sgg.evaluation.rules import Setup as Setup
    from sgg.formats.api import FORMATS as FORMATS
    from sgg.formats.base import Contents as Contents
    from sgg.formats.base import Format as Format
    from sgg.formats.base import Source as Source
    from sgg.formats.base import WritableFormat as WritableFormat
    from sgg.models.detectors.base import Detector as Detector
    from sgg.models.detectors.base import DetectorSetup as DetectorSetup
    from sgg.models.features.frequency import FrequencyBias as FrequencyBias
    from sgg.models.features.geometry import PAIR_CODE_WIDTH as PAIR_CODE_WIDTH
    from sgg.models.features.geometry import pair_code as pair_code
    from sgg.models.features.words import WordEmbedding as WordEmbedding
    from sgg.models.layers.common import PerClassLinear as PerClassLinear
    from sgg.models.outputs import Objects as Objects
    from sgg.models.relation.head import Encoding as Encoding
    from sgg.models.relation.head import Feature as Feature
    from sgg.models.relation.head import HeadSetup as HeadSetup
    from sgg.models.relation.head import Pairs as Pairs
    from sgg.models.relation.head import PairScores as PairScores
    from sgg.models.relation.head import RelationHead as RelationHead
    from sgg.structures.registry import load_plugin as load_plugin

# Imported on first use, so that a metric or a format never pays for torch. Each registry comes
# from a module that has filled it, so that sgg's own names are taken before a plug-in's.
_NAMES = {
    "sgg.config.build.detector": "DETECTORS",
    "sgg.config.build.heads": "HEADS",
    "sgg.debias": "DEBIAS_METHODS Debias DebiasSetup TrainingImage",
    "sgg.evaluation.matching": "Matches",
    "sgg.evaluation.metrics": "METRICS Metric",
    "sgg.evaluation.plugin_options": "set_options",
    "sgg.evaluation.rules": "Setup",
    "sgg.formats.base": "Contents Format Source WritableFormat",
    "sgg.formats.api": "FORMATS",
    "sgg.models.detectors.base": "Detector DetectorSetup",
    "sgg.models.features.frequency": "FrequencyBias",
    "sgg.models.features.geometry": "PAIR_CODE_WIDTH pair_code",
    "sgg.models.features.words": "WordEmbedding",
    "sgg.models.layers.common": "PerClassLinear",
    "sgg.models.outputs": "Objects",
    "sgg.models.relation.head": "Encoding Feature HeadSetup Pairs PairScores RelationHead",
    "sgg.structures.registry": "load_plugin",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sgg.plugins' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
