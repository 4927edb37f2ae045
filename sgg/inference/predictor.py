"""The `Predictor` that Python programs use, and `load`, which makes one from a model's name."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike

from sgg.checkpoints.file import DETECTION, Checkpoint, open_checkpoint
from sgg.checkpoints.load_model import load_model, stored_settings
from sgg.checkpoints.resolve import OPEN_VOCAB, STARTER
from sgg.config.build.heads import protocol_of
from sgg.config.build.model import head_predicts_attributes, validate_config
from sgg.config.build.transforms import build_preprocessing
from sgg.config.build.unused import warn_of_unused_settings
from sgg.config.load import Config, Section, check_settings, make_config, read_shipped_config
from sgg.config.roles import NOT_IN_PREDICT_RUN, only, select_keys, without
from sgg.config.schema import SMALLEST_DETECTOR_SIZE, Settings
from sgg.data.samples import SampleMaker
from sgg.formats.given_objects import with_objects
from sgg.inference.inputs import Input, ObjectValidator, PathLike, frames_of, input_of, inputs_of
from sgg.inference.pipeline import OnError, Pipeline
from sgg.inference.postprocess import Thresholds
from sgg.inference.verification import BUDGET, Verifier
from sgg.inference.video import LiveTracker, VideoPipeline
from sgg.inference.word_lists import look_for, read_words, use_predicates
from sgg.io.hashing import file_digest
from sgg.io.hub import OPEN_VOCAB_DETECTOR, STARTER_DETECTOR, require_reachable, whole_copy
from sgg.io.images import PhotoLike
from sgg.io.video import Video, checked_fps
from sgg.models.detectors.base import DETECTORS, Detector, FunctionDetector
from sgg.models.detectors.hub import load_hub_detector
from sgg.models.relation.model import RelationModel
from sgg.runtime.devices import Precision, resolve_device
from sgg.structures.errors import CheckpointError, ConfigError
from sgg.structures.events import USUAL_FPS
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# For checkpoints without a PREDICT section, whose pixel-free heads have always run on DETR.
_FIRST_RELEASE_DEFAULTS = {"PREDICT.DETECTOR": STARTER_DETECTOR}


class Predictor:
    """A loaded model that turns images into scene graphs. `sgg.load` returns one."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    @property
    def vocabulary(self) -> Vocabulary:
        """The labels and predicates that the model knows, or those that it was asked for."""
        known, asked = self.pipeline.model.vocabulary, self.pipeline.spelling.values()
        return replace(known, objects=tuple(asked)) if asked else known

    def predict(
        self,
        photo: PhotoLike,
        boxes: ArrayLike | None = None,
        labels: Sequence[str | None] | None = None,
        *,
        scores: ArrayLike | None = None,
        object_ids: Sequence[object] | None = None,
        **options: Any,
    ) -> SceneGraph:
        """Return the scene graph of one image.

        Args:
            photo: a path, a PIL image, or an RGB array of (height, width, 3).
            boxes: (N, 4) x1 y1 x2 y2 in pixels of the upright image. They come back unchanged and
                in order. Without them, the objects are detected.
            labels: a name for each box. A label that is None or left out is predicted.
            scores: (N,) the confidence in each box, from 0 to 1.
            object_ids: an id for each box, which comes back as text.
            **options: which objects, triplets and attributes to keep: `top`, `min_score`,
                `max_repeats`, `max_parts`, `keep_mirrored`, `min_object_score`, `max_objects`,
                `same_label_iou`, `any_label_iou`, `attributes`, `min_attribute_score` and
                `max_attributes`. They are the flags of `sgg predict`, with None for `all`.

        Returns:
            The graph, with its boxes in pixels of the image and its relations best first.

        Raises:
            SggError: if the image cannot be read, the model cannot take the objects, or an option
                is unknown or out of range.
        """
        given = input_of(photo)
        if boxes is not None:
            graph = with_objects(given.graph, boxes, labels, scores, object_ids)
            given = replace(given, graph=graph, has_boxes=True)
        elif not all(column is None for column in (labels, scores, object_ids)):
            raise ConfigError("labels, scores and object_ids describe boxes. Give boxes too.")
        chosen = self.pipeline.thresholds.selection(options, detected=boxes is None)
        (result,) = self.pipeline.run([given], chosen)
        return result.graph

    def predict_many(
        self,
        photos: PathLike | Iterable[PhotoLike | SceneGraph] | None = None,
        *,
        boxes: Iterable[SceneGraph] | None = None,
        on_error: OnError | None = None,
        **options: Any,
    ) -> Iterator[SceneGraph]:
        """Return a lazy iterator over the scene graphs of many images.

        Args:
            photos: a folder, or paths, PIL images, arrays or graphs. A graph gives its id, its
                image and its recorded size, and its objects are ignored.
            boxes: in place of `photos`, graphs whose objects are to be related.
            on_error: is called with the id and the error of an image that cannot be read, which
                is then skipped.
            **options: as for `predict`.

        Returns:
            A graph for each image, in order. Its boxes are in the frame of the recorded size if
            there is one, and otherwise in pixels of the image.

        Raises:
            SggError: unless exactly one of `photos` and `boxes` is given; and while iterating, as
                for `predict`.
        """
        if boxes is not None and photos is None:
            inputs: Iterable[Input] = map(_input_with_boxes, boxes)
        elif photos is not None and boxes is None:
            inputs = inputs_of(photos)
        else:
            raise ConfigError("Give photos=, or else boxes=: graphs that name their own images.")
        chosen = self.pipeline.thresholds.selection(options, detected=boxes is None)
        return (result.graph for result in self.pipeline.run(inputs, chosen, on_error=on_error))

    def predict_video(
        self,
        video: PathLike | Iterable[PhotoLike],
        *,
        fps: float | None = None,
        embedder: PathLike | None = None,
        **options: Any,
    ) -> Iterator[SceneGraph]:
        """Return a lazy iterator over the graphs of a video's frames, with tracks.

        Args:
            video: a file; a folder of frames, which go in natural order; or any iterable of
                frames, which `tracker` then takes one at a time.
            fps: for a file, the most frames to take in a second. Otherwise, the frames' rate; the
                default is 25.
            embedder: a re-identification run, for the appearance of the tracks.
            **options: as for `predict`.

        Returns:
            A graph for each frame, with `video`, `frame` and `time`, whose `object_ids` are tracks.

        Raises:
            SggError: as for `predict`; and for a damaged video, after the frames before the damage.
        """
        if not isinstance(video, str | os.PathLike):
            return map(self.tracker(fps=fps, embedder=embedder, **options).update, frames_of(video))
        pipeline = VideoPipeline.of(self.pipeline, options, embedder)
        return chain.from_iterable(pipeline.graphs(Video(Path(video), fps)))

    def tracker(
        self,
        *,
        fps: float | None = None,
        name: str = "camera",
        embedder: PathLike | None = None,
        **options: Any,
    ) -> LiveTracker:
        """Return a tracker for one camera, whose `update(frame, time)` gives each graph at once.

        Args:
            fps: the rate of frames that come without a time; the default is 25.
            name: the graphs' `video`.
            embedder: a re-identification run, for the appearance of the tracks.
            **options: as for `predict`.

        Raises:
            SggError: if the embedder cannot be loaded, or an option is unknown or out of range.
        """
        pipeline = VideoPipeline.of(self.pipeline, options, embedder)
        return LiveTracker(pipeline, name, checked_fps(fps) or USUAL_FPS)

    def predicate_scores(
        self, graph: SceneGraph, subject: int, object: int, *, photo: PhotoLike | None = None
    ) -> dict[str, float]:
        """Return every predicate's probability for one pair of a graph's objects.

        Args:
            graph: a prediction, or any graph with boxes.
            subject: a row of its objects, as in `graph.pairs`.
            object: another row.
            photo: replaces `graph.image`, for a model that reads pixels.

        Returns:
            The relation head's probabilities by predicate, best first, before any verification.

        Raises:
            SggError: if the rows are equal or out of range, the image cannot be read, or the model
                cannot take the objects.
        """
        given, rows = replace(_input_with_boxes(graph), pixels=photo), range(len(graph.boxes))
        if subject not in rows or object not in rows or subject == object:
            raise ConfigError(
                f"image {graph.id}: subject is {subject} and object is {object}. Give two "
                f"different rows of its {len(rows)} objects, counted from 0."
            )
        return self.pipeline.predicate_scores(given, (subject, object))


def _input_with_boxes(graph: object) -> Input:
    if not isinstance(graph, SceneGraph):
        raise ConfigError(
            f"boxes holds a {type(graph).__name__}. Give graphs, as in boxes=sgg.read(FILE), or "
            "use `predict` for one image's boxes."
        )
    return Input(graph, has_boxes=True)


def load(
    model: str | Path | None = None,
    *,
    device: str | torch.device | None = None,
    detector: str | Path | Callable[..., Any] | None = None,
    names: str | Sequence[str] = (),
    detector_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    config_file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    predicates: str | Sequence[str] | None = None,
    verify: bool = False,
    verify_budget: int = BUDGET,
) -> Predictor:
    """Load a model, ready to predict.

    Args:
        model: `open-vocab`, `starter`, a checkpoint, a run folder or a hub id. The default is
            `open-vocab`, or `starter` under another `detector`.
        device: such as "cpu" or "cuda:1". The default is CUDA if there is one.
        detector: finds the objects in place of the model's own: a hub id or its folder, or a
            function from a PIL image to (boxes, labels, scores).
        names: the labels that an open-vocabulary model or detector looks for. "@FILE" stands for
            the lines of a file.
        detector_size: the shorter side at which a hub detector sees an image.
        rename: maps given or detected labels to the model's.
        config_file: for a checkpoint with no config in or beside it.
        settings: maps config keys to values that override the checkpoint's.
        predicates: the only predicates to write, in any wording. "@FILE" works here too.
        verify: whether SigLIP looks at the pairs whose verb is in doubt.
        verify_budget: the most pairs of an image that it looks at.

    Returns:
        A `Predictor`, with `predict`, `predict_many`, `predict_video`, `tracker`,
        `predicate_scores` and `vocabulary`.

    Raises:
        SggError: if the model cannot be found or read, or an argument does not suit it.
    """
    overrides = check_settings(settings or {}, "settings")
    is_empty_list = isinstance(names, list) and not names
    names = read_words(names, "names") if isinstance(names, str) or len(names) else ()
    predicates = None if predicates is None else read_words(predicates, "predicates")
    if not isinstance(verify_budget, int) or verify_budget < 1:
        raise ConfigError(f"verify_budget is {verify_budget!r}. Give a whole number of 1 or more.")
    if model is None:
        is_other = detector is not None or detector_size is not None
        model = STARTER if is_other else OPEN_VOCAB if names else default_model()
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
        labels = look_for(network, read_words(names, "names"), renames)
        spelling = {label: name for name, label in labels.items()}
        renames |= {name: label for name, label in labels.items() if name != label}
    if predicates:
        use_predicates(network, predicates)
    asked = {
        "names": [*spelling.values()],
        "predicates": predicates,
        "verify": verify and verify_budget,
    }
    by_detector = network.detector.predicts_attributes and DETECTION in checkpoint.tasks
    has_attributes = by_detector or head_predicts_attributes(config)
    logger.info(
        "%s on %s: %d labels, %d predicates, %s attributes.",
        model if model == OPEN_VOCAB else config.MODEL.ROI_RELATION_HEAD.PREDICTOR,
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
    pipeline = Pipeline(
        network,
        maker,
        precision,
        ObjectValidator(network, _protocols(checkpoint, network), renames),
        _detector_loader(
            network, config.PREDICT, precision, detector, () if spelling else names, detector_size
        ),
        partial(_identity, checkpoint.path, config, network, asked),
        thresholds,
        has_attributes,
        spelling,
        Verifier(place, verify_budget) if verify else None,
    )
    if detector is not None:
        _ = pipeline.detector  # so that a mistake shows here, and not at the first image
    return Predictor(pipeline)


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
