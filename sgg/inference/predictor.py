"""A loaded model, as Python programs use it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from sgg.inference.jobs import Input, PathLike, job_of, jobs_of
from sgg.inference.pipeline import OnError, Pipeline
from sgg.io.photos import PhotoLike
from sgg.models.detectors.outside import with_objects
from sgg.structures.errors import ConfigError
from sgg.structures.graph import SceneGraph
from sgg.structures.vocabulary import Vocabulary


class Predictor:
    """What `sgg.load` returns. `selection` takes the fields of `PostprocessOptions`, such as `top`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    @property
    def vocabulary(self) -> Vocabulary:
        """The labels and predicates that it knows, or those that it was asked for."""
        known, asked = self.pipeline.relater.model.vocabulary, self.pipeline.spelling.values()
        return replace(known, objects=tuple(asked)) if asked else known

    def predict(
        self,
        photo: PhotoLike,
        boxes: ArrayLike | None = None,
        labels: Sequence[str | None] | None = None,
        *,
        scores: ArrayLike | None = None,
        object_ids: Sequence[object] | None = None,
        **selection: Any,
    ) -> SceneGraph:
        """Return the graph of a path, a PIL image, or an RGB array of (height, width, 3).

        `boxes` are x1, y1, x2, y2 in pixels of the upright photo. They come back as they are,
        with their `labels`, `scores` and `object_ids`. A missing label is predicted.
        """
        job = job_of(photo)
        if boxes is not None:
            given = with_objects(job.graph, boxes, labels, scores, object_ids)
            job = replace(job, graph=given, has_boxes=True)
        elif not all(column is None for column in (labels, scores, object_ids)):
            raise ConfigError("labels, scores and object_ids describe boxes. Give boxes too.")
        chosen = self.pipeline.thresholds.selection(selection, detected=boxes is None)
        (result,) = self.pipeline.run([job], chosen)
        return result.graph

    def predict_many(
        self,
        photos: PathLike | Iterable[PhotoLike | SceneGraph] | None = None,
        *,
        boxes: Iterable[SceneGraph] | None = None,
        on_error: OnError | None = None,
        **selection: Any,
    ) -> Iterator[SceneGraph]:
        """Yield a graph for each of `photos`, or for each graph of `boxes`, as it is asked for.

        A photo that cannot be read raises, unless `on_error` takes its id and the error.
        """
        if boxes is not None and photos is None:
            jobs: Iterable[Input] = map(_job_with_boxes, boxes)
        elif photos is not None and boxes is None:
            jobs = jobs_of(photos)
        else:
            raise ConfigError("Give photos, or else boxes: graphs that name their own photos.")
        chosen = self.pipeline.thresholds.selection(selection, detected=boxes is None)
        results = self.pipeline.run(jobs, chosen, on_error=on_error)
        return (result.graph for result in results)

    def predicate_scores(
        self, graph: SceneGraph, subject: int, object: int, *, photo: PhotoLike | None = None
    ) -> dict[str, float]:
        """Return every predicate's probability for one pair of a graph's objects, best first.

        These are the relation head's own, before any verification.

        Args:
            graph: a prediction, or any graph with boxes.
            subject: a row of its objects, as in `graph.pairs`.
            object: another row.
            photo: stands in for `graph.image`, for a model that reads pixels.
        """
        rows = range(len(graph.boxes))
        if subject not in rows or object not in rows or subject == object:
            raise ConfigError(
                f"image {graph.id}: subject is {subject} and object is {object}. Give two "
                f"different rows of its {len(rows)} objects, counted from 0."
            )
        job = replace(_job_with_boxes(graph), pixels=photo)
        return self.pipeline.predicate_scores(job, (subject, object))


def _job_with_boxes(graph: object) -> Input:
    if not isinstance(graph, SceneGraph):
        raise ConfigError(
            f"boxes holds a {type(graph).__name__}. Give graphs, as in boxes=sgg.read(FILE), or "
            "use `predict` for one photo's boxes."
        )
    return Input(graph, has_boxes=True)
