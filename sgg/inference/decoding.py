"""A photo's way up to the model. It may run in another thread."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from PIL import Image

from sgg.data.samples import Sample, SampleMaker
from sgg.inference.jobs import Input
from sgg.io.photos import as_photo, photo_size
from sgg.models.detectors.base import Detector
from sgg.structures.errors import PhotoError
from sgg.structures.graph import SceneGraph


@dataclass(frozen=True, eq=False)
class Decoded:
    sample: Sample  # whose graph has a size, and no objects yet
    find: Callable[[], SceneGraph] | None = None  # runs the detector that was given
    photo: Image.Image | None = None  # at full size, if it was asked for


def decode(
    job: Input, maker: SampleMaker, detector: Detector | None, *, keep_photo: bool = False
) -> Decoded:
    """A model that needs no pixels reads at most a file's header, for a size that is not given."""
    graph = job.graph
    opens = maker.needs_pixels or detector or keep_photo or job.pixels is not None
    photo = _photo(job) if opens else None
    if graph.width and graph.height:
        width, height = graph.width, graph.height
    elif photo is not None:
        width, height = photo.size
    elif graph.image is not None:
        width, height = photo_size(graph.image)
    else:
        raise PhotoError(f"image {graph.id}: has no size. Give its 'width' and 'height'.")
    blank = replace(SceneGraph.empty(graph.id, graph.image), width=width, height=height)
    sample = maker.for_test(blank, photo)
    find = detector.prepare_find(photo, blank) if detector and photo else None
    return Decoded(sample, find, photo if keep_photo else None)


def _photo(job: Input) -> Image.Image:
    source = job.graph.image if job.pixels is None else job.pixels
    if source is None:
        raise PhotoError(f"image {job.graph.id}: names no photo. Give its path under 'image'.")
    return as_photo(source)
