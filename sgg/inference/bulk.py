"""Predicting on a list of images, into files, pictures or a stream."""

import json
import logging
import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Generator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from sgg.checkpoints.resolve import OPEN_VOCAB, STARTER
from sgg.formats.api import read
from sgg.inference.inputs import InputList
from sgg.inference.pipeline import Pipeline
from sgg.inference.postprocess import PostprocessOptions
from sgg.inference.writers.features import DETECTOR_KEY, FeatureFile, stored_detector
from sgg.inference.writers.graphs import GraphWriter
from sgg.io.atomic import remove, write_text
from sgg.io.guard import claim, note_input, reading_outputs, require_writable
from sgg.io.text import read_start
from sgg.runtime.world import DistContext
from sgg.structures.errors import DataError, OutputError, PhotoError
from sgg.structures.graph import SceneGraph
from sgg.visualize.drawing import draw
from sgg.visualize.gallery import Gallery, open_gallery, picture_name, require_own_page
from sgg.visualize.text import above_score

if TYPE_CHECKING:
    from sgg.models.detectors.base import Detector

logger = logging.getLogger(__name__)

Failures = dict[str, str]  # the reason, by id
_SECONDS_BETWEEN_BARS_IN_A_LOG = 60


@dataclass(frozen=True)
class Pictures:
    """Where and how the graphs are drawn."""

    folder: Path
    format: str
    top: int
    min_score: float = 0.0  # the score of a triplet that is drawn

    def shown(self, graph: SceneGraph) -> SceneGraph:
        return above_score(graph, self.min_score)

    def path(self, graph: SceneGraph) -> Path:
        return self.folder / picture_name(graph.id, self.format)

    def begin(self, out: Path) -> None:
        """Record these options. A picture that is older than the record was drawn with others."""
        # Stopped runs hold this very text.
        options = f"folder={self.folder!a}, format={self.format!a}, top={self.top!a}"
        record, text = _pictures_record(out), f"Pictures({options}, least={self.min_score!a})"
        if not record.is_file() or record.read_bytes() != text.encode():
            write_text(record, text)

    def gallery(self) -> AbstractContextManager[Gallery]:
        return open_gallery(self.folder, top=self.top, format=self.format)


@dataclass(frozen=True)
class BulkRun:
    """A prediction over a list of inputs, with its outputs and progress bar."""

    pipeline: Pipeline[Any]
    inputs: InputList
    options: PostprocessOptions
    pictures: Pictures | None = None
    features: Path | None = None
    overwrite: bool = False
    show_from: float = 0.0  # the minimum score of a triplet that the user is shown
    # How many graphs each threshold left empty; the others count under None.
    _emptied: Counter[str | None] = field(default_factory=Counter, init=False)
    _failures: Failures = field(default_factory=dict, init=False)  # of this process

    def stream(self, show: Callable[[SceneGraph], object]) -> Failures:
        """Pass each graph to `show`, and return the failures. Such a run cannot resume."""
        self._check(self.features)
        identity, options = self._resolve(None) if self.features else ({}, self.options)
        features = FeatureFile(self.features, identity) if self.features else None
        if features:
            features.begin(self.inputs.photos, overwrite=self.overwrite)
        unshown = None
        with ExitStack() as stack:
            gallery = stack.enter_context(self.pictures.gallery()) if self.pictures else None
            graphs = self._graphs(self.inputs.photos, options, features)
            for graph in stack.enter_context(closing(graphs)):
                try:
                    show(graph)
                except BrokenPipeError as error:
                    if not (features or gallery):
                        raise
                    show, unshown = lambda _: None, error  # the files are still wanted
                if gallery and self.pictures:
                    gallery.add(self.pictures.shown(graph))
        if features:
            features.finish(each for each in self.inputs.photos if each not in self._failures)
        if unshown:
            raise unshown
        self._warn_if_mostly_empty(self._emptied, options)
        return self._failures

    def into(self, path: Path, world: DistContext) -> Failures:
        """Write or resume the graph file, and return the failures. Every process calls this."""
        self._check(path, self.features)
        writer = GraphWriter(path)
        require_writable(writer.failed)
        # The first process decides, as it alone changes the files.
        decided = self._resolve(writer) if world.is_main else ({}, self.options)
        identity, options = world.gather(decided)[0]
        features = FeatureFile(self.features, identity) if self.features else None
        with ExitStack() as stack:
            left: list[str] = []
            if world.is_main:
                stack.enter_context(writer.locked())
                left = self._begin(writer, identity, features)
            left = world.gather(left)[0]
            share = set(left[world.rank :: world.size])
            graphs = self._graphs(share, options, features, world.rank)
            for graph in stack.enter_context(closing(graphs)):
                if self.pictures:
                    shown = self.pictures.shown(graph)
                    draw(shown, self.pictures.path(graph), top=self.pictures.top)
                writer.append(graph, world.rank)  # last, as it marks the image done
            failures = dict(ChainMap(*world.gather(self._failures)))
            emptied: Counter[str | None] = sum(world.gather(self._emptied), Counter())
            if world.is_main:
                self._finish(writer, features, failures)
                self._warn_if_mostly_empty(emptied, options)
        return failures

    @property
    def _detector(self) -> "Detector | None":
        """The external detector, if one finds the objects."""
        return self.pipeline.detector if self.inputs.boxes is None else None

    def _check(self, *outputs: Path | None) -> None:
        for photo in filter(None, self.inputs.photos.values()):  # outputs open before images do
            note_input(photo)
        for output in filter(None, outputs):
            require_writable(output)
        if self.pictures:
            require_own_page(self.pictures.folder)
        for graph in self.inputs.boxes or ():
            self.pipeline.validator.check(graph)
        if self.inputs.boxes is not None:
            logger.info("The objects are the given boxes.")
        elif self._detector:
            logger.info("The objects are those that %s finds.", self._detector.setup.name)

    def _identity(self) -> dict[str, str]:
        parts = {
            "boxes": None if self.inputs.boxes is None else self.inputs.boxes.digest(),
            "detector": self._detector and self._detector.run_identity(),
            "rename": sorted(self.pipeline.validator.label_map.renames.items()),
            **asdict(self.options),
        }
        for name in ("max_parts", "one_subject"):  # the runs of older versions lack them
            if parts[name] in (None, ()):
                del parts[name]
        return self.pipeline.identity() | {name: str(value) for name, value in parts.items()}

    def _resolve(self, writer: GraphWriter | None) -> tuple[dict[str, str], PostprocessOptions]:
        """Return the run's identity, and its options.

        Where a detector's default threshold has changed, a new run records its number. A run that
        recorded none began under the former one, and resumes with it.
        """
        identity, options, detector = self._identity(), self.options, self._detector
        former = detector.former_min_score if detector else None
        if detector is None or former is None or options.min_object_score is not None:
            return identity, options
        if self.overwrite or not self._was_begun_with(identity, writer):
            return identity | {"min_object_score": str(detector.default_min_score)}, options
        logger.warning(
            "This run began when %s's default --min-object-score was %g, and resumes with that. "
            "Add --overwrite to start again with %g.",
            *(detector.setup.name, former, detector.default_min_score),
        )
        return identity, replace(options, min_object_score=former)

    def _was_begun_with(self, identity: dict[str, str], writer: GraphWriter | None) -> bool:
        if self.features and self.features.is_file():
            with suppress(OutputError):  # it holds another run's
                FeatureFile(self.features, identity).begin({}, overwrite=False)
                return True
        return writer is not None and identity.items() <= writer.recorded_identity().items()

    def _warn_if_mostly_empty(
        self, emptied: Counter[str | None], options: PostprocessOptions
    ) -> None:
        if 2 * emptied[None] >= emptied.total():
            return
        of_objects = options.min_object_score
        if of_objects is None and self.inputs.boxes is None:
            of_objects = self.pipeline.default_min_score
        for name, kind, score, effect in (
            ("min_object_score", "object", of_objects, "fewer than two objects"),
            ("min_score", "triplet", options.min_score, "no relation"),
            ("show_from", "triplet", self.show_from, "no relation to show"),
        ):
            if emptied[name]:
                logger.warning(
                    "The %s threshold of %g left %d of %d images with %s. Lower it with --%s.",
                    *(kind, score, emptied[name], emptied.total(), effect, name.replace("_", "-")),
                )

    def _begin(
        self, writer: GraphWriter, identity: dict[str, str], features: FeatureFile | None
    ) -> list[str]:
        photos = self.inputs.photos
        if features:
            features.begin(photos, overwrite=self.overwrite)
        is_complete = features.has if features else None
        done = writer.begin(identity, photos, is_complete, overwrite=self.overwrite)
        with suppress(DataError), reading_outputs():
            if read_start(record := _pictures_record(writer.path), 9) == b"Pictures(":
                claim(record)
        if self.pictures:
            self.pictures.begin(writer.path)
        elif len(done) < len(photos):  # pictures of earlier runs may no longer be true
            remove(_pictures_record(writer.path))
        if done:
            logger.info("%s has %d of the %d images already.", writer.path, len(done), len(photos))
        return [image_id for image_id in photos if image_id not in done]

    def _graphs(
        self,
        ids: Collection[str],
        options: PostprocessOptions,
        features: FeatureFile | None,
        rank: int = 0,
    ) -> Generator[SceneGraph, None, None]:
        def skip(image_id: str, error: PhotoError) -> None:
            logger.error("%s", error)
            self._failures[image_id] = str(error)
            bar.update()

        bar = tqdm(
            total=len(ids),
            unit=" images",
            disable=len(ids) < 2 or rank > 0,
            mininterval=0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_BARS_IN_A_LOG,
        )
        inputs = self.inputs.select(ids)
        results = self.pipeline.run(inputs, options, features=bool(features), on_error=skip)
        with bar, logging_redirect_tqdm([logging.getLogger("sgg")]), closing(results):
            for result in results:
                if features and result.features:
                    features.add(result.graph.id, result.graph.image, result.features)
                scores = result.graph.triplet_scores()
                is_hidden = len(scores) and scores.max() < self.show_from
                self._emptied["show_from" if is_hidden else result.emptied_by] += 1
                yield result.graph
                bar.update()

    def _finish(
        self, writer: GraphWriter, features: FeatureFile | None, failures: Failures
    ) -> None:
        ids = writer.finish(self.inputs.photos)
        if lost := self.inputs.photos.keys() - ids - failures.keys():
            raise OutputError(
                f"{writer.path}: lacks {len(lost)} graphs that were made. Write to a folder that "
                "all machines share, and that nothing else changes."
            )
        if features:
            features.finish(ids)
        self._list_failures(writer.failed, failures)
        logger.info("%s holds %d graphs.", writer.path, len(ids))
        if self.pictures:
            records = (writer.record, _pictures_record(writer.path))
            since = max(record.stat().st_mtime_ns for record in records)
            with self.pictures.gallery() as gallery:
                for graph in read(writer.path) if ids else ():
                    picture = self.pictures.path(graph)
                    is_stale = picture.exists() and picture.stat().st_mtime_ns < since
                    gallery.add(self.pictures.shown(graph), redraw=is_stale)

    def _list_failures(self, path: Path, failures: Failures) -> None:
        ids = (image_id for image_id in self.inputs.photos if image_id in failures)
        if lines := [json.dumps({"id": i, "error": failures[i]}) + "\n" for i in ids]:
            write_text(path, "".join(lines))
            logger.info("%s lists the images that were skipped.", path)
        else:
            remove(path)


def model_begun_with(out: Path | None, features: Path | None) -> str | None:
    """Return the shipped model that an earlier run into these files must have used, if any."""
    recorded = GraphWriter(out).recorded_identity() if out else {}
    detector = recorded.get(DETECTOR_KEY) or (features and stored_detector(features))
    if not detector:
        return None
    return OPEN_VOCAB if detector == "OpenVocab" else STARTER


def _pictures_record(out: Path) -> Path:
    return out.with_name(f".{out.name}.pictures")
