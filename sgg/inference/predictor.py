"""The `Predictor` that Python programs use, and `load`, which makes one from a model's name."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from sgg.formats.given_objects import with_objects
from sgg.inference.export_folder import find_export
from sgg.inference.inputs import Input, PathLike, frames_of, input_of, inputs_of
from sgg.inference.pipeline import OnError, Pipeline
from sgg.inference.postprocess import VERIFY_BUDGET
from sgg.inference.video import LiveTracker, VideoPipeline
from sgg.io.images import PhotoLike
from sgg.io.video import Video, checked_fps
from sgg.structures.errors import ConfigError
from sgg.structures.events import USUAL_FPS
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)


class Predictor:
    """A loaded model that turns images into scene graphs. `sgg.load` returns one."""

    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.pipeline = pipeline

    @property
    def vocabulary(self) -> Vocabulary:
        """The labels and predicates that the model knows, or those that it was asked for."""
        known, asked = self.pipeline.vocabulary, self.pipeline.spelling.values()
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
    device: "str | torch.device | None" = None,
    detector: str | Path | Callable[..., Any] | None = None,
    names: str | Sequence[str] = (),
    detector_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    config_file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    predicates: str | Sequence[str] | None = None,
    verify: bool = False,
    verify_budget: int = VERIFY_BUDGET,
    fast: bool = False,
) -> Predictor:
    """Load a model, ready to predict.

    Args:
        model: `open-vocab`, `starter`, a checkpoint, a run folder, a hub id, or a folder of
            `sgg export`. The default is `open-vocab`, or `starter` under another `detector`. An
            export takes only `device` and `rename`.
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
        fast: whether `open-vocab` trades a little recall for speed.

    Returns:
        A `Predictor`, with `predict`, `predict_many`, `predict_video`, `tracker`,
        `predicate_scores` and `vocabulary`.

    Raises:
        SggError: if the model cannot be found or read, or an argument does not suit it.
    """
    for_checkpoint: dict[str, Any] = {
        "detector": detector,
        "names": names,
        "detector_size": detector_size,
        "config_file": config_file,
        "settings": settings,
        "predicates": predicates,
        "verify": verify,
        "fast": fast,
    }
    # Each runtime is imported only when it is used: an export must not load torch.
    if model is not None and (folder := find_export(model)):
        from sgg.inference.onnx_pipeline import load_export

        pipeline = load_export(folder, str(device or "auto"), rename or {}, for_checkpoint)
        logger.info("Running the export in %s with ONNX Runtime on %s.", folder, pipeline.device)
        return Predictor(pipeline)
    from sgg.inference.torch_loading import load_checkpoint

    return Predictor(
        load_checkpoint(
            model, device=device, rename=rename, verify_budget=verify_budget, **for_checkpoint
        )
    )
