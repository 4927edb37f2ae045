"""The two files of the original's custom-image mode."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgg.io.atomic import atomic_path, write_text
from sgg.models.outputs import Prediction, best_foreground
from sgg.structures.batch import Size
from sgg.structures.vocabulary import BACKGROUND, Vocabulary


def custom_record(prediction: Prediction, size: Size, full_size: Size) -> str:
    """Return one image's JSON: boxes in the resized frame, pairs by predicate probability alone."""
    objects = _best_first(prediction.scores)
    scores = prediction.probabilities[:, 1:].amax(1)
    pairs = _best_first(scores)
    record: dict[str, Any] = {
        "bbox": prediction.boxes[objects],
        "bbox_labels": prediction.labels[objects],
        "bbox_scores": prediction.scores[objects],
        "rel_pairs": objects.argsort()[prediction.pairs[pairs]],
        "rel_labels": best_foreground(prediction.probabilities[pairs]),
        "rel_scores": scores[pairs],
        "rel_all_scores": prediction.probabilities[pairs],
    }
    if prediction.attributes is not None:  # the original leaves them out
        record["bbox_attribute_scores"] = prediction.attributes[objects]
    record = {key: values.tolist() for key, values in record.items()}
    # Ours, so that readers need not work the resizing out again.
    return json.dumps(record | {"resized_size": size, "image_size": full_size})


def write_custom_files(
    folder: Path, photos: Sequence[str], records: Iterable[str], vocabulary: Vocabulary
) -> Path:
    """Write `records`, one an image, as they come; return the path of the predictions."""
    path = folder / "custom_prediction.json"
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("{")
        for index, record in enumerate(records):
            file.write(f'{", " if index else ""}"{index}": {record}')
        file.write("}")
    info = {
        "idx_to_files": photos,
        "ind_to_classes": [BACKGROUND, *vocabulary.objects],
        "ind_to_predicates": [BACKGROUND, *vocabulary.predicates],
    }
    if vocabulary.attributes:
        info["ind_to_attributes"] = [BACKGROUND, *vocabulary.attributes]
    write_text(folder / "custom_data_info.json", json.dumps(info))
    return path


def _best_first(scores: Tensor) -> Tensor:
    """Return the order by falling score. Of two equals the later is first, as in the original."""
    return torch.flip(scores.argsort(stable=True), [0])
