"""The original's custom-image mode: photos in, `custom_prediction.json` out."""

import logging
from pathlib import Path

from sgg.compat.custom_prediction import custom_record, write_custom_files
from sgg.config.schema import HEAD
from sgg.engine.results import joined_by_rank
from sgg.engine.testing import EvalLoop
from sgg.io.photo_paths import find_photos
from sgg.io.photos import photo_size
from sgg.io.text import read_json
from sgg.structures.errors import ConfigError, PhotoError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol

logger = logging.getLogger(__name__)


def custom_photos(source: str, protocol: Protocol | None) -> list[str]:
    """Return the photos of a folder or JSON list, having checked that each one opens."""
    if protocol is not Protocol.SGDET:
        raise ConfigError(
            "TEST.CUSTUM_EVAL has no boxes to give, so it needs SGDet. Set MODEL.RELATION_ON True, "
            f"and {HEAD}.USE_GT_BOX and USE_GT_OBJECT_LABEL False."
        )
    if Path(source).suffix.lower() == ".json":
        photos: list[str] = read_json(Path(source), list[str])
    else:
        found = find_photos([source])
        # As in the original, a photo's path starts with the folder as it was typed.
        below = found.photos if Path(source).is_dir() else [""]
        photos = [str(Path(source, name)) for name in below]
        if found.strays:
            logger.warning(
                "%s: passed over %d files that are not photos.", source, len(found.strays)
            )
    faults = []
    for photo in photos:
        try:
            photo_size(Path(photo))
        except PhotoError as error:
            faults.append(error)
    if faults or not photos:
        raise PhotoError(list_some(faults, 20, "\n") or f"{source}: has no photos. Check the path.")
    return photos


def predict_custom_photos(eval_loop: EvalLoop, photos: list[str]) -> None:
    folder = Path(eval_loop.config.DETECTED_SGG_DIR)
    graphs = [SceneGraph.empty(photo, Path(photo).absolute()) for photo in photos]
    lines = folder / ".custom_prediction.jsonl"
    with joined_by_rank(lines, eval_loop.world) as file:
        # Readers of these files open the photos as stored, so EXIF rotation is not applied.
        for sample, prediction in eval_loop.predict(graphs, as_original=True):
            file.write(f"{custom_record(prediction, sample.size, sample.full_size)}\n".encode())
    if eval_loop.world.is_main:
        with lines.open(encoding="utf-8") as records:
            path = write_custom_files(
                folder, photos, map(str.strip, records), eval_loop.model.vocabulary
            )
        lines.unlink()
        logger.info("Wrote the graphs of %d photos to %s.", len(photos), path)
