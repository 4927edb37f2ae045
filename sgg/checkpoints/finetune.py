"""Fine-tuning: the initial weights of a new run, and which of a checkpoint's tensors it takes."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.checkpoints.file import DETECTION, Checkpoint, read_checkpoint
from sgg.checkpoints.load_model import check_attributes, merge_checkpoint_config
from sgg.checkpoints.remap import rows_by_name, undeclared_tensors, vocabulary_of
from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.checkpoints.state_dict import MatchedTensors, load_tensors, match_tensors, running_means
from sgg.compat import imagenet
from sgg.compat.tensor_names import is_attribute_head, is_backbone_body
from sgg.config.build.datasets import Datasets
from sgg.config.build.detector import head_protocol, is_external, needs_detector
from sgg.config.build.faster_rcnn import VGG
from sgg.config.build.model import needs_detector_attributes
from sgg.config.load import Config, Section
from sgg.config.roles import without
from sgg.config.schema import HEAD, Settings
from sgg.data.statistics import label_counts
from sgg.models.base import Model
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.detectors.precomputed import check_dataset
from sgg.models.features.frequency import FrequencyBias
from sgg.models.features.words import OpenWords, WordEmbedding, glove_vectors, text_model_vectors
from sgg.models.layers.common import NameKind
from sgg.models.layers.norms import with_epsilon
from sgg.models.relation.model import RelationModel
from sgg.models.relation.predicate_map import known_wordings
from sgg.structures.errors import ConfigError, list_some
from sgg.structures.protocol import Protocol
from sgg.structures.registry import is_plugged_in
from sgg.structures.vocabulary import BACKGROUND, Vocabulary

logger = logging.getLogger(__name__)

_ATTRIBUTE_ON = "MODEL.ATTRIBUTE_ON"
_BODY = "detector.backbone.body."
_BOX_HEAD = "detector.box_head."
_COPIED_FROM = {
    f"{extractor}.{mlp}.": f"detector.{head}.features.mlp."
    for extractor in ("object_features", "union_features")
    for mlp, head in (("mlp", "box_head"), ("attribute_mlp", "attribute_head"))
}


@dataclass(frozen=True)
class InitWeights:
    """The weights that a new run starts from (None is random), and the config that suits them."""

    config: Config
    checkpoint: Checkpoint | None = None

    @property
    def is_backbone_only(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.tasks == ()

    def tasks(self) -> tuple[str, ...]:
        """Return the protocols, and detection, that the model can be tested on once trained."""
        protocol = head_protocol(self.config)
        if protocol is None:
            return (DETECTION,)
        trained = self.checkpoint is not None and DETECTION in self.checkpoint.tasks
        detects = trained or is_external(self.config)
        protocols = [Protocol.PREDCLS]
        if not protocol.gives_labels:
            protocols += [Protocol.SGCLS, Protocol.SGDET] if detects else [Protocol.SGCLS]
        return (*([DETECTION] if detects else []), *map(str, protocols))


def resolve_init_weights(config: Config, *, has_attributes: bool = False) -> InitWeights:
    """Read the initial weights that `config` names, downloading them if need be.

    Args:
        config: the settings.
        has_attributes: whether the data has attributes. If so, weights with attributes switch
            them on, unless the user set MODEL.ATTRIBUTE_ON False.

    Raises:
        CheckpointError: if the weights cannot be read.
        ConfigError: if they contradict an override, or the run needs a trained detector.
    """
    model = config.MODEL
    source = (model.RELATION_ON and model.PRETRAINED_DETECTOR_CKPT) or model.WEIGHT
    if source != model.WEIGHT and model.WEIGHT and not imagenet.is_imagenet_source(model.WEIGHT):
        logger.warning("MODEL.WEIGHT is not read, because PRETRAINED_DETECTOR_CKPT is given.")
    has_backbone = needs_detector(config) and not is_external(config)
    if not has_backbone and imagenet.is_imagenet_source(source):
        if needs_detector(config):
            logger.info("MODEL.WEIGHT is not read: %s brings its own.", model.DETECTOR.NAME)
        source = ""
    if not source or imagenet.is_imagenet_source(source):
        _check_untrained_detector(config)
    if not source:
        if has_backbone:
            _warn_of_random_backbone(model)
        return InitWeights(config)

    checkpoint, expected = read_init_weights(source, config)
    keeps_attributes = has_attributes and _ATTRIBUTE_ON not in config.overrides
    if expected and not (model.ATTRIBUTE_ON or keeps_attributes):
        expected = expected | {_ATTRIBUTE_ON: False}
    start = InitWeights(merge_checkpoint_config(config, expected, checkpoint.path), checkpoint)
    if DETECTION not in checkpoint.tasks:
        _check_untrained_detector(start.config)
    if model.ATTRIBUTE_ON and not start.is_backbone_only:
        check_attributes(start.config, checkpoint)
    return start


def initialise(model: Model, start: InitWeights, datasets: Datasets) -> None:
    """Give a new model its initial weights, matching classes by name where the lists differ.

    Raises:
        CheckpointError: if the detector or the backbone of `start` does not fit the model.
    """
    for dataset in datasets.train:
        check_dataset(model.detector, dataset.table, dataset.source)
    if start.checkpoint is None:
        _init_priors(model, start.config, datasets, given=())
        return
    matched = match_tensors(model, start.checkpoint)
    if start.checkpoint.has_attributes and not model.vocabulary.attributes:
        matched = _without_attributes(matched)
    if start.is_backbone_only:
        tensors = _backbone_tensors(model, matched)
        _init_priors(model, start.config, datasets, tensors)
        load_tensors(model, tensors)
        return

    old, new = vocabulary_of(start.checkpoint, start.config), model.vocabulary
    old = old if new.attributes else replace(old, attributes=())
    given = matched.fitting(model.state_dict()) if old == new else ()
    _init_priors(model, start.config, datasets, given)
    if old != new:
        matched = with_new_names(model, matched, old)
    load_tensors(model, trained_tensors(model, matched))


def _backbone_tensors(model: Model, matched: MatchedTensors) -> dict[str, Tensor]:
    """Return the tensors of an ImageNet backbone, which must cover the model's whole backbone."""
    matched.require(
        {name: own for name, own in model.state_dict().items() if name.startswith(_BODY)},
        extra=[n for n in matched.extra if is_backbone_body(n) and "num_batches_tracked" not in n],
        hint="Set MODEL.BACKBONE and MODEL.RESNETS to the network that these weights are for.",
    )
    path = matched.checkpoint.path
    logger.info("The backbone starts from %s; all other layers start fresh.", path)
    return matched.tensors


def trained_tensors(model: Model, matched: MatchedTensors) -> dict[str, Tensor]:
    """Return the tensors to fine-tune from: the whole detector, and what fits of the head."""
    own, checkpoint = model.state_dict(), matched.checkpoint
    matched.require(
        {name: tensor for name, tensor in own.items() if name.startswith("detector.")},
        extra=[n for n in matched.extra if model.needs_pixels and checkpoint.is_detector_tensor(n)],
        hint="Use the backbone, RPN and MODEL.ROI_BOX_HEAD settings that this detector was "
        "trained with; MLP_HEAD_DIM is the one that most often differs.",
    )
    # Mean features and a method's state are those of the new data, from its first step.
    data_dependent = ("debiasing.", *(f"{prefix}." for prefix in running_means(model)))
    own = {name: tensor for name, tensor in own.items() if not name.startswith(data_dependent)}
    fitting = matched.fitting(own)
    if any(name.startswith("head.") for name in fitting):
        fresh = sorted({name.rpartition(".")[0] for name in own.keys() - fitting.keys()})
        logger.info(
            "The detector and the relation head start from %s. Layers that start fresh: %s.",
            *(checkpoint.path, list_some(fresh, 20) or "none"),
        )
    else:
        logger.info("The detector starts from %s.", checkpoint.path)
    return _copies(fitting, own) | fitting if DETECTION in checkpoint.tasks else fitting


def _without_attributes(matched: MatchedTensors) -> MatchedTensors:
    """Return the tensors without the attribute head, and with the box head at its full width.

    Beside an attribute head, the box head has half the width. The added half is a copy to which
    its last layers give no weight, so the detections stay the same.
    """
    logger.info(
        "%s was trained with attributes. This run has none, so their layers are left out.",
        matched.checkpoint.path,
    )
    tensors = dict(matched.tensors)
    for name, tensor in matched.tensors.items():
        if name.startswith(f"{_BOX_HEAD}features.mlp.fc7."):
            tensors[name] = torch.cat([tensor, tensor])
        elif name in (f"{_BOX_HEAD}classify.weight", f"{_BOX_HEAD}regress.weight"):
            tensors[name] = F.pad(tensor, (0, tensor.shape[1]))
    extra = [name for name in matched.extra if not is_attribute_head(name)]
    return replace(matched, tensors=tensors, extra=extra)


def with_new_names(model: Model, matched: MatchedTensors, old: Vocabulary) -> MatchedTensors:
    """Return the tensors with their rows matched to the model's classes by name, and log it."""
    reworded = {}
    if isinstance(model.detector, OpenVocabDetector):  # "wear" starts from "wearing"
        others = [name for name in model.vocabulary.predicates if name not in old.predicates]
        reworded = known_wordings(old.predicates, others)
    tensors = rows_by_name(model, matched.tensors, old, model.vocabulary, reworded)
    has_head = any(name.startswith("head.") for name in tensors)
    is_own = model.detector.external_source is None
    for kind in get_args(NameKind):
        names = getattr(model.vocabulary, kind)
        if not names or (kind == "predicates" and not has_head):
            continue
        kept = {*getattr(old, kind), *(reworded if kind == "predicates" else ())}
        new = [name for name in names if name not in kept]
        logger.info(
            "%s that keep the checkpoint's weights, by name: %d of %d. New: %s.",
            "Labels" if kind == "objects" else kind.capitalize(),
            *(len(names) - len(new), len(names), list_some(new, 20) or "none"),
        )
        if unnamed := sorted(_unnamed(model, kind, old) & tensors.keys()):
            logger.warning(
                "The %s differ from the checkpoint's, so these tensors are not copied: %s. They "
                "have an axis of classes, but no names for it. Make such a layer a PerClassLinear "
                "or a WordEmbedding, whose rows follow their names.",
                *(kind, list_some(unnamed, 20)),
            )
            # Every detector tensor must be loaded, so these keep their initial values.
            built = model.detector.state_dict(prefix="detector.")
            tensors = {name: tensor for name, tensor in tensors.items() if name not in unnamed}
            tensors |= {name: built[name] for name in unnamed if name in built}
        if new and kind == "objects" and model.protocol is Protocol.SGDET and is_own:
            logger.warning(
                "The frozen detector cannot find the %d new classes. Train it on this data first.",
                len(new),
            )
    return replace(matched, tensors=tensors)


def _unnamed(model: Model, kind: NameKind, old: Vocabulary) -> set[str]:
    """Return the plug-ins' tensors that would give classes one another's weights."""
    before, after = getattr(old, kind), getattr(model.vocabulary, kind)
    found: set[str] = set()
    if before != after and is_plugged_in(type(model.detector)):
        found |= {f"detector.{name}" for name in undeclared_tensors(model.detector, kind)}
    if before != after and isinstance(model, RelationModel) and is_plugged_in(type(model.head)):
        names = undeclared_tensors(model.head, kind, by_size=len(before) == len(after))
        found |= {f"head.{name}" for name in names}
    return found


def _copies(tensors: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """Return copies of the detector's box MLP, which the head's feature extractors start from."""
    return {
        name: tensors[source].clone()
        for name in wanted
        for prefix, original in _COPIED_FROM.items()
        if name.startswith(prefix) and (source := original + name.removeprefix(prefix)) in tensors
    }


def _init_priors(model: Model, config: Config, datasets: Datasets, given: Collection[str]) -> None:
    """Initialise what needs no training: word vectors, frequency tables and label counts.

    `given` names the tensors that a checkpoint is about to fill.
    """
    init_word_vectors(model, config, given)
    _init_frequency_tables(model, config, datasets, given)
    if isinstance(model.detector, OpenVocabDetector) and "detector.digest" not in given:
        tables = [dataset.table for dataset in datasets.train]
        labels = [torch.from_numpy(label_counts(table, model.vocabulary)) for table in tables]
        objects, relations = torch.stack(labels).sum(0)
        model.detector.start(objects, relations, sum(map(len, tables)))


def _init_frequency_tables(
    model: Model, config: Config, datasets: Datasets, given: Collection[str]
) -> None:
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, FrequencyBias) and f"{name}.table" not in given
    ]
    if not tables:
        return
    counted = datasets.triplet_counts(model.vocabulary)
    ids, numbers = map(torch.from_numpy, counted.nonzero())
    counts = torch.sparse_coo_tensor(
        ids, numbers.int(), counted.shape, is_coalesced=True, check_invariants=True
    )
    for table in tables:
        table.start_from_counts(counts, config.MODEL.ROI_RELATION_HEAD.FREQUENCY_SMOOTHING)
        if table.listed is not None:
            logger.info(
                "With so many names the frequency table is sparse: the %s pairs of labels with the "
                "most relations have a row each, and the others share their labels' rows.",
                f"{len(table.listed) - 1:,}",
            )


def init_word_vectors(model: Model, config: Config, given: Collection[str]) -> None:
    """Fill the word embeddings that are not `given`: from GloVe, a text model, or at random."""
    tables = []
    for name, module in model.named_modules():
        if isinstance(module, OpenWords) and f"{name}.stored" not in given:
            module.start()
        if isinstance(module, WordEmbedding) and f"{name}.weight" not in given:
            tables.append(module)
    for width in sorted({table.embedding_dim for table in tables}):
        of_width = [table for table in tables if table.embedding_dim == width]
        words = list(dict.fromkeys(word for table in of_width for word in table.words))
        predicates = {word for t in of_width if t.kind == "predicates" for word in t.words}
        vectors = dict(zip(words, torch.randn(len(words), width), strict=True))
        named = [word for word in words if word != BACKGROUND]
        vectors |= _known_vectors(named, predicates, width, config)
        for table in of_width:
            table.start_from(vectors)


def _known_vectors(
    words: list[str], predicates: Collection[str], width: int, config: Config
) -> dict[str, Tensor]:
    glove = Path(config.GLOVE_DIR).expanduser() / f"glove.6B.{width}d.txt"
    if glove.is_file():
        # A predicate takes the mean of its words, so that "standing on" is not "standing in".
        phrases = {name: name.split(" ") for name in words if name in predicates}
        found = glove_vectors(glove, [*words, *chain(*phrases.values())], width)
        vectors = {name: found[name] for name in words if name in found}
        for name, parts in phrases.items():
            if known := [found[part] for part in parts if part in found]:
                vectors[name] = torch.stack(known).mean(0)
        logger.info(
            "Word vectors come from %s; the %d words that it lacks start at random.",
            *(glove, len(words) - len(vectors)),
        )
        return vectors
    if text_model := config.MODEL.ROI_RELATION_HEAD.TEXT_MODEL:
        logger.info("Word vectors come from the text model %s.", text_model)
        return text_model_vectors(text_model, words, width)
    logger.log(
        logging.INFO if config.GLOVE_DIR == "." else logging.WARNING,
        "Word vectors start at random: there is no %s, and %s.TEXT_MODEL names no hub model.",
        *(glove, HEAD),
    )
    return {}


def read_init_weights(source: str, config: Config) -> tuple[Checkpoint, Settings | None]:
    """Return the weights, and the settings that they expect."""
    if source.startswith(imagenet.HUB):
        repo = source.removeprefix(imagenet.HUB)
        settings = imagenet.timm_settings(repo)
        return Checkpoint(Path(repo), imagenet.timm_tensors(repo), tasks=()), settings
    in_catalog = source.startswith(imagenet.CATALOG)
    path = imagenet.catalog_file(source) if in_catalog else resolve_checkpoint(source)
    if source != imagenet.VGG_WEIGHTS and (in_catalog or source.endswith(".pkl")):
        return Checkpoint(path, imagenet.caffe2_tensors(path), tasks=()), None
    checkpoint = read_checkpoint(path)
    tensors = checkpoint.tensors
    if "bn1.running_var" in tensors:  # a ResNet in torchvision's and timm's spelling
        # The file does not state its normalisation, so the command line may override this.
        usual = without(imagenet.TORCH_RESNET_SETTINGS, config.overrides)
        return Checkpoint(path, with_epsilon(tensors), tasks=()), usual
    if "features.0.weight" in tensors or all(map(is_backbone_body, tensors)):
        return Checkpoint(path, tensors, tasks=()), None
    return checkpoint, checkpoint.settings


def _warn_of_random_backbone(model: Section) -> None:
    if model.BACKBONE.CONV_BODY == VGG:
        logger.warning(
            "The backbone starts from random weights. For those that the original starts from, "
            "set MODEL.WEIGHT %s.",
            imagenet.VGG_WEIGHTS,
        )
    elif model.RELATION_ON or model.BACKBONE.NORM == "frozen":
        logger.warning(
            "The backbone starts from random weights, and %s. For better results set "
            "MODEL.WEIGHT %stimm/resnet50.a1_in1k.",
            "stays so" if model.RELATION_ON else "needs MODEL.BACKBONE.NORM group for that",
            imagenet.HUB,
        )


def _check_untrained_detector(config: Config) -> None:
    """Raise a `ConfigError` if the run would read a frozen layer that nothing has trained."""
    hint = "Give one as MODEL.PRETRAINED_DETECTOR_CKPT (tools/detector_pretrain_net.py makes one)"
    if head_protocol(config) is Protocol.SGDET:
        raise ConfigError(
            f"SGDet training needs a trained detector. {hint}, or use MODEL.DETECTOR.NAME Hub or "
            f"DATASETS.DETECTIONS, or set {HEAD}.USE_GT_BOX True."
        )
    if config.MODEL.RELATION_ON and not is_external(config) and needs_detector_attributes(config):
        raise ConfigError(
            f"This head predicts no attributes, so they need a trained detector. {hint}, or use "
            f"the {HEAD}.PREDICTOR MotifPredictor in SGCls."
        )
