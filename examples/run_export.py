"""Print a photo's best triplets with an ONNX export, using only onnxruntime, NumPy and Pillow.

Usage: python run_export.py EXPORT_FOLDER PHOTO
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def resized(photo: Image.Image, short_side: int, longest_side: int) -> Image.Image:
    """Return the photo with its shorter side at `short_side`, unless the longer gets too long."""
    low, high = sorted(photo.size)
    short = short_side if high / low * short_side <= longest_side else longest_side * low / high
    short = round(short)
    sides = (short, int(short * high / low)) if short else (1, longest_side)
    size = sides if photo.width < photo.height else sides[::-1]
    return photo.resize(size, Image.Resampling.BILINEAR)


def main(folder: Path, path: Path, top: int = 10) -> None:
    if not (folder / "sgdet.onnx").is_file():
        sys.exit(f"{folder}: has no sgdet.onnx. Name the export of a model that detects objects.")
    export = json.loads((folder / "export.json").read_bytes())
    session = onnxruntime.InferenceSession(folder / "sgdet.onnx")

    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    small = resized(photo, export["resizing"]["short_side"], export["resizing"]["longest_side"])
    inputs = {
        "image": np.asarray(small),
        "min_object_score": np.array(export["thresholds"]["min_object_score"], np.float32),
    }
    wanted = ["boxes", "labels", "scores", "pairs", "predicates", "relation_scores"]
    boxes, labels, scores, pairs, predicates, relation_scores = session.run(wanted, inputs)
    boxes = boxes * np.tile(np.divide(photo.size, small.size), 2)  # in the photo's own pixels

    def describe(row: int) -> str:
        name = export["vocabulary"]["objects"][labels[row]]
        return f"{export['spelling'].get(name, name)} {boxes[row].round().astype(int).tolist()}"

    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    for row in np.flatnonzero(has_area[pairs].all(1) & (predicates >= 0))[:top]:  # best first
        subject, target = pairs[row]
        score = scores[subject] * scores[target] * relation_scores[row]
        predicate = export["vocabulary"]["predicates"][predicates[row]]
        print(f"{score:.3f}  {describe(subject)} {predicate} {describe(target)}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
