"""Loading a checkpoint for prediction, with the user's names, predicates and detector."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sgg.checkpoints.file import DETECTION, Checkpoint, open_checkpoint
from sgg.checkpoints.load_model import load_model, stored_settings
from sgg.checkpoints.resolve import OPEN_VOCAB, SHIPPED_WEIGHTS, STARTER
from sgg.config.build.heads import protocol_of
from sgg.config.build.model import head_predicts_attributes, validate_config
from sgg.config.build.transforms import build_preprocessing
from sgg.config.build.unused import warn_of_unused_settings
from sgg.config.load import Config, Section, check_settings, make_config, read_shipped_config
from sgg.config.roles import NOT_IN_PREDICT_RUN, only, select_keys, without
from sgg.config.schema import SMALLEST_DETECTOR_SIZE, Settings
from sgg.data.samples import SampleMaker
from sgg.inference.inputs import ObjectValidator
from sgg.inference.postprocess import Thresholds
from sgg.inference.torch_pipeline import TorchPipeline
from sgg.inference.verification import Verifier
from sgg.inference.word_lists import read_words
from sgg.io.hashing import file_digest
from sgg.io.hub import OPEN_VOCAB_DETECTOR, STARTER_DETECTOR, require_reachable, whole_copy
from sgg.models.detectors.base import DETECTORS, Detector, FunctionDetector
from sgg.models.detectors.hub import load_hub_detector
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.relation.model import RelationModel
from sgg.runtime.devices import Precision, resolve_device
from sgg.structures.errors import CheckpointError, ConfigError, list_some
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)

# For checkpoints without a PREDICT section, whose pixel-free heads have always run on DETR.
_FIRST_RELEASE_DEFAULTS = {"PREDICT.DETECTOR": STARTER_DETECTOR}


def load_checkpoint(
    model: str | Path | None,
    *,
    device: str | torch.device | None,
    detector: str | Path | Callable[..., Any] | None,
    names: str | Sequence[str],
    detector_size: int | None,
    rename: Mapping[str, str] | None,
    config_file: str | Path | None,
    settings: Mapping[str, Any] | None,
    predicates: str | Sequence[str] | None,
    verify: bool,
    verify_budget: int,
    fast: bool,
) -> TorchPipeline:
    """Return the pipeline of a checkpoint. The arguments are those of `sgg.load`."""
    overrides = check_settings(settings or {}, "settings")
    is_empty_list = isinstance(names, list) and not names
    names = read_words(names, "names") if isinstance(names, str) or len(names) else ()
    predicates = None if predicates is None else read_words(predicates, "predicates")
    if not isinstance(verify_budget, int) or verify_budget < 1:
        raise ConfigError(f"verify_budget is {verify_budget!r}. Give a whole number of 1 or more.")
    if model is None:
        is_other = detector is not None or detector_size is not None
        model = STARTER if is_other else OPEN_VOCAB if names or fast else default_model()
    place = resolve_device(str(device or overrides.get("MODEL.DEVICE", "auto")))
    checkpoint = open_checkpoint(model)
    defaults = _starter_defaults() if model == STARTER else _FIRST_RELEASE_DEFAULTS
    config = make_config(defaults, stored_settings(checkpoint, config_file), overrides=overrides)
    if protocol_of(config) is None:
        raise CheckpointError(
            f"{checkpoint.path}: its config is that of a detector alone (MODEL.RELATION_ON is "
            "False), and a graph needs a relation head. Give the checkpoint of a relation run."
        )
    validate_config(config)
    if overrides:
        warn_of_unused_settings(config)
    config, network, precision = load_model(
        checkpoint, config.updated({"MODEL.DEVICE": str(place)})
    )
    assert isinstance(network, RelationModel)
    vocabulary, renames, spelling = network.vocabulary, dict(rename or {}), {}
    thresholds = Thresholds.of(config.PREDICT)
    if detector is not None:
        thresholds = _for_detector(thresholds, detector, config)
    elif network.detector.takes_names and (names or is_empty_list):
        labels = _look_for(network, read_words(names, "names"), renames)
        spelling = {label: name for name, label in labels.items()}
        renames |= {name: label for name, label in labels.items() if name != label}
    if fast:
        _use_fast_setting(network, detector)
    if predicates:
        _use_predicates(network, predicates)
    asked = {
        "names": [*spelling.values()],
        "predicates": predicates,
        "verify": verify and verify_budget,
        "fast": fast,
    }
    by_detector = network.detector.predicts_attributes and DETECTION in checkpoint.tasks
    has_attributes = by_detector or head_predicts_attributes(config)
    head = config.MODEL.ROI_RELATION_HEAD.PREDICTOR
    logger.info(
        "%s on %s: %d labels, %d predicates, %s attributes.",
        model if model in SHIPPED_WEIGHTS else f"{model} ({head})",
        place,
        len(network.detector.labels if network.detector.takes_names else vocabulary.objects),
        len(network.vocabulary.predicates),
        len(vocabulary.attributes) if has_attributes else "no",
    )

    maker = SampleMaker(
        vocabulary,
        build_preprocessing(config),
        network.needs_pixels,
        needs_photos=network.detector.needs_photos,
    )
    protocols, external = _protocols(checkpoint, network), network.detector.setup.external
    own_names = () if spelling else names
    pipeline = TorchPipeline(
        device=str(place),
        validator=ObjectValidator(
            network, protocols, {**external.label_map.renames, **renames}, relabels=external.relabel
        ),
        identity=partial(_identity, checkpoint.path, config, network, asked),
        thresholds=thresholds,
        has_attributes=has_attributes,
        classifies_boxes=network.detector.classifies_boxes,
        spelling=spelling,
        model=network,
        maker=maker,
        precision=precision,
        load_detector=_detector_loader(
            network, config.PREDICT, precision, detector, own_names, detector_size
        ),
        verifier=Verifier(place, verify_budget) if verify else None,
    )
    if detector is not None:
        _ = pipeline.detector  # so that a mistake shows here, and not at the first image
    return pipeline


def default_model() -> str:
    """Return `open-vocab`, unless the hub is out of reach and only the starter's files are here."""
    if whole_copy(OPEN_VOCAB_DETECTOR) or not whole_copy(STARTER_DETECTOR):
        return OPEN_VOCAB
    try:
        require_reachable(OPEN_VOCAB_DETECTOR)
    except CheckpointError as error:
        logger.warning(
            "Using the older model `starter`, whose files are here. The default, `open-vocab`, "
            "needs a download: run `sgg fetch open-vocab` with a network. %s",
            error,
        )
        return STARTER
    return OPEN_VOCAB


def _look_for(
    model: RelationModel, names: Sequence[str], renames: Mapping[str, str]
) -> dict[str, str]:
    """Have an open-vocabulary model detect only `names`. Return its own label for each."""
    known, name_of = model.vocabulary.object_ids, dict[str, str]()
    for name in names:
        # A stored label has training statistics, and needs no text model.
        plain = name.casefold().replace("_", " ")
        label = renames.get(name) or (plain if name not in known and plain in known else name)
        if name_of.setdefault(label, name) != name:
            raise ConfigError(
                f"The names {name_of[label]!r} and {name!r} are both {label!r} to the model. "
                "Keep one."
            )
    if not model.extend_vocabulary(name_of):
        model.detector.look_for(list(name_of))
        return {name: label for label, name in name_of.items()}
    raise ConfigError("This model's relation head takes no new labels. Give names that it knows.")


def _use_predicates(model: RelationModel, predicates: Sequence[str]) -> None:
    """Have any model predict only `predicates`, and say which it was not trained on."""
    if by_meaning := model.use_predicates(predicates):
        listed = [f"{name!r} (as {nearest!r})" for name, nearest in by_meaning.items()]
        logger.warning(
            "The relation head knows these predicates only by their meaning: %s. If one is "
            "misread, reword it, or teach it with `sgg fit --model open-vocab`.",
            list_some(listed, 100),
        )


def _use_fast_setting(model: RelationModel, external: object) -> None:
    if external is not None or not isinstance(model.detector, OpenVocabDetector):
        raise ConfigError(
            "The fast setting is for open-vocab, and models fine-tuned from it, with their own "
            "detector. Leave out --fast."
        )
    model.detector.use_fast_setting()


def _for_detector(thresholds: Thresholds, detector: object, config: Config) -> Thresholds:
    """Return the thresholds for use with `detector`. A model's own suit only its usual one."""
    if DETECTORS[config.MODEL.DETECTOR.NAME].classifies_boxes:
        return replace(thresholds, min_score=0.0, min_object_score=None)
    is_usual = str(detector) == (config.PREDICT.DETECTOR or STARTER_DETECTOR)
    return thresholds if is_usual else replace(thresholds, show_from=0.0)


def _starter_defaults() -> Settings:
    """Return the starter's PREDICT section.

    Its checkpoint lacks it, and must not change: its hash identifies stopped runs.
    """
    return only(read_shipped_config("starter.yaml"), select_keys("predict"))


def _protocols(checkpoint: Checkpoint, model: RelationModel) -> list[Protocol]:
    """Return the protocols that the model's trained layers support.

    The original's checkpoints do not say which layers were trained, so their config decides.
    """
    most_given_first, detector = list(Protocol), model.detector
    protocols = [protocol for protocol in most_given_first if protocol in checkpoint.tasks]
    if checkpoint.is_original or not model.needs_pixels:
        protocols = most_given_first[: most_given_first.index(model.head.setup.protocol) + 1]
    if detector.classifies_boxes and model.needs_pixels:
        return most_given_first
    if not detector.external_source:
        return protocols
    # A file of detections says nothing of new images.
    finds = detector.finds_objects and detector.setup.precomputed is None
    finds &= Protocol.SGCLS in protocols or not detector.setup.external.relabel
    given = [protocol for protocol in protocols if protocol.gives_boxes]
    return [*given, Protocol.SGDET] if finds else given


def _detector_loader(
    model: RelationModel,
    defaults: Section,
    precision: Precision,
    detector: str | Path | Callable[..., Any] | None,
    names: Sequence[str],
    size: int | None,
) -> Callable[[], Detector] | None:
    if size is not None and size < SMALLEST_DETECTOR_SIZE:
        raise ConfigError(f"The detector's size is {size}. Give {SMALLEST_DETECTOR_SIZE} or more.")
    if detector is None and model.head.takes_any_label and not model.needs_pixels:
        detector = defaults.DETECTOR or model.head.default_detector
        if names and detector == STARTER_DETECTOR:
            detector = None  # DETR takes no names, and saying so needs no download
    if detector is None or callable(detector):
        if names or size:
            raise ConfigError(
                "Names and a detector's size are for a hub detector. Name one with --detector, or "
                "for names, use the model open-vocab."
            )
        return partial(FunctionDetector, model.detector.setup, detector) if detector else None
    load = partial(load_hub_detector, is_size_asked=size is not None)
    if str(detector) == (defaults.DETECTOR or STARTER_DETECTOR):
        size = size or defaults.DETECTOR_SIZE
    setup = model.detector.setup.for_finder(str(detector))
    return partial(load, setup, precision.device, names, size, precision.dtype)


def _identity(
    weights: Path, config: Config, model: RelationModel, asked: Mapping[str, object]
) -> dict[str, str]:
    """Return what identifies the model in a run that may resume.

    Options that are not used stay out, so that the runs of earlier versions resume.
    """
    digest = file_digest(weights, repr(model.head.setup.vocabulary).encode())
    chosen = {k: str(v) for k, v in without(config.settings, NOT_IN_PREDICT_RUN).items()}
    return {"model": digest, **chosen} | {k: str(v) for k, v in asked.items() if v}
