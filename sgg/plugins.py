"""All that a plug-in imports from sgg, and the way to load one from Python."""

from typing import TYPE_CHECKING

from sgg import _lazy_imports

# Each registry comes from a module that has filled it, so that the built-in names are taken first.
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
else:
    __getattr__, __dir__, __all__ = _lazy_imports(__name__)
