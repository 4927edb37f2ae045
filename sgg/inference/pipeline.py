"""Decoding, detecting, relating and selecting, for a stream of photos."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from sgg.engine.devices import friendly_oom
from sgg.inference.admission import ObjectValidator
from sgg.inference.decoding import Decoded, decode
from sgg.inference.jobs import Input
from sgg.inference.relating import Draft, Features, Relater
from sgg.inference.selection import PostprocessOptions, Thresholds
from sgg.inference.verification import PAIRS, Verifier
from sgg.io.ahead import work_ahead
from sgg.models.detectors.base import Detector
from sgg.models.detectors.open_vocab import OpenVocabDetector
from sgg.models.detectors.outside import UNLABELLED, only_objects
from sgg.structures.errors import ConfigError, PhotoError
from sgg.structures.graph import SceneGraph, names
from sgg.structures.protocol import Protocol

OnError = Callable[[str, PhotoError], object]  # takes the id of a photo that cannot be read

_MEMORY_CURE = "Lower TEST.RELATION.PAIRS_PER_CHUNK or INPUT.MIN_SIZE_TEST with --set."


@dataclass(frozen=True, eq=False)
class Result:
    graph: SceneGraph
    features: Features | None = None
    emptied_by: str | None = None  # the threshold of `PostprocessOptions` that left it no relation


@dataclass(frozen=True, eq=False)
class Pipeline:
    relater: Relater
    admission: ObjectValidator
    load_detector: Callable[[], Detector] | None  # None leaves it to the model
    identity: Callable[[], dict[str, str]]  # of the weights and settings
    thresholds: Thresholds
    spelling: Mapping[str, str] = field(default_factory=dict)  # the user's, by the model's label
    verifier: Verifier | None = None

    @cached_property
    def detector(self) -> Detector | None:
        """It loads when it is first needed, so that given boxes need no download."""
        if self.load_detector is not None:
            detector = self.load_detector()
            self.admission.check_detector(detector)
            return detector
        if Protocol.SGDET not in self.admission.protocols:
            model = self.relater.model
            listed = model.detector.setup.listed
            raise ConfigError(
                f"This model was trained for {model.protocol}"
                f"{f' on the detections of {listed.setup.name}' if listed else ''}, and finds no "
                "objects itself. Give it --boxes or --detector (in Python, boxes= or detector=)."
            )
        if isinstance(own := self.relater.model.detector, OpenVocabDetector):
            own.load()
        return None

    def run(
        self,
        jobs: Iterable[Input],
        selection: PostprocessOptions,
        *,
        features: bool = False,
        on_error: OnError | None = None,
    ) -> Generator[Result, None, None]:
        if selection.attributes and not self.relater.has_attributes:
            raise ConfigError(
                "Attributes are asked for, but this model was not trained to predict any. Use one "
                "that was, such as by `sgg fit --attributes`, or do not ask for them."
            )
        tasks = ((job, None if job.has_boxes else self.detector) for job in jobs)
        ahead = work_ahead(
            lambda task: self._decode(*task, selection),
            tasks,
            may_wait=lambda task: task[0].pixels is None,
        )
        with closing(ahead):
            for (job, _), decoding in ahead:
                try:
                    decoded = decoding.result()
                except PhotoError as error:
                    if on_error is None:
                        raise
                    on_error(job.graph.id, error)
                else:
                    yield self._infer(job, decoded, selection, features)

    @torch.no_grad()
    def predicate_scores(self, job: Input, pair: tuple[int, int]) -> dict[str, float]:
        """Return every predicate's probability for one pair of the job's boxes, best first."""
        selection = PostprocessOptions()
        draft = self._relate(
            self._decode(job, None, selection, verifies=False), job.graph, selection
        )
        (scores,) = self.relater.probabilities(draft, np.array([pair], np.int64)).tolist()
        named = zip(self.relater.model.vocabulary.predicates, scores, strict=True)
        return dict(sorted(named, key=lambda item: -item[1]))

    def _decode(
        self,
        job: Input,
        detector: Detector | None,
        selection: PostprocessOptions,
        *,
        verifies: bool = True,
    ) -> Decoded:
        """Objects that have their labels spare an open-vocabulary detector's pass and download."""
        maker = self.relater.maker
        are_labelled = (job.has_boxes or detector) and UNLABELLED not in job.graph.labels
        if are_labelled and self.relater.model.detector.classifies_boxes:
            maker = replace(maker, needs_pixels=bool(selection.attributes))
        return decode(job, maker, detector, keep_photo=verifies and self.verifier is not None)

    @torch.no_grad()
    def _infer(
        self, job: Input, decoded: Decoded, selection: PostprocessOptions, features: bool
    ) -> Result:
        with friendly_oom(_MEMORY_CURE):
            if job.has_boxes:
                draft = self._relate(decoded, job.graph, selection)
            elif self.detector is None:
                draft = self.relater.detect(decoded.sample, selection, prune=not self.verifier)
                draft = replace(draft, graph=self._respelled(draft.graph))
            else:
                draft = self._detect(self.detector, decoded, selection)
            graph = self._verified(draft, decoded)
            rows = selection.relations(graph, detected=not job.has_boxes, parts=self.relater.parts)
            graph = graph.with_relations(rows)
            emptied_by = "min_object_score" if draft.starved else None
            if (
                selection.min_score
                and selection.top != 0
                and len(graph.boxes) > 1
                and not len(rows)
            ):
                emptied_by = "min_score"
            computed = self.relater.features(draft, graph.pairs) if features else None
            return Result(graph, computed, emptied_by)

    def _relate(
        self, decoded: Decoded, objects: SceneGraph, selection: PostprocessOptions
    ) -> Draft:
        """The objects keep their own labels, whatever the model calls them."""
        self.admission.check(objects)
        draft = self.relater.relate(decoded.sample, self.admission.renamed(objects), selection)
        predicted = self._respelled(draft.graph).labels
        labels = np.where(objects.labels == UNLABELLED, predicted, objects.labels)
        return replace(draft, graph=replace(draft.graph, labels=labels))

    def _respelled(self, graph: SceneGraph) -> SceneGraph:
        return replace(graph, labels=names(self.spelling.get(n, n) for n in graph.labels))

    def _verified(self, draft: Draft, decoded: Decoded) -> SceneGraph:
        graph = draft.graph
        if self.verifier is None or not len(graph.pairs):
            return graph
        assert decoded.photo is not None
        rows, predicates = graph.best_first(PAIRS), self.relater.model.vocabulary.predicates
        probabilities = self.relater.probabilities(draft, graph.pairs[rows])
        return self.verifier(graph, rows, probabilities, predicates, decoded.photo)

    def _detect(self, detector: Detector, decoded: Decoded, selection: PostprocessOptions) -> Draft:
        assert decoded.find is not None
        found = decoded.find()
        rows = selection.objects(found, detector.default_min_score)
        usable = self.admission.usable(only_objects(found, rows), detector)
        draft = self._relate(decoded, usable, selection)
        return replace(draft, starved=selection.leaves_no_pair(found, rows))
