"""The original's names for Visual Genome's splits, and where their files go."""

import os
from pathlib import Path

from sgg.formats.base import SPLITS
from sgg.structures.errors import DataError

_ANNOTATIONS = {
    "VG_stanford_filtered_with_attribute": "VG-SGG-with-attri.h5",
    "VG_stanford_filtered": "VG-SGG.h5",
}
CATALOG_NAMES = tuple(f"{base}_{split}" for base in _ANNOTATIONS for split in SPLITS)
ZERO_SHOT_FILE = "zeroshot_triplet.pytorch"


def is_catalog_name(text: str | Path) -> bool:
    return str(text) in CATALOG_NAMES


def vg_folder() -> Path:
    """Return the folder of Visual Genome's files: vg/ in $SGG_DATA_DIR, or in datasets/."""
    return Path(os.environ.get("SGG_DATA_DIR") or "datasets").expanduser() / "vg"


def dictionary_name(annotations: str) -> str:
    """Return the name of the vocabulary file that goes with an HDF5 file of this name."""
    stem = Path(annotations).stem
    return f"VG-SGG-dicts{stem.removeprefix('VG-SGG')}.json"


def resolve(name: str) -> tuple[Path, str]:
    """Return the HDF5 file and the split that a catalog name stands for."""
    base, split = name.rsplit("_", 1)
    folder = vg_folder()
    needed = (_ANNOTATIONS[base], dictionary_name(_ANNOTATIONS[base]), "image_data.json")
    if missing := [str(folder / file) for file in needed if not (folder / file).is_file()]:
        raise DataError(
            f"{name} needs {', '.join(missing)}. Put {', '.join(needed)} in {folder.absolute()}, "
            "and the photos in VG_100K beside them. `sgg fetch vg150` downloads them, and "
            "SGG_DATA_DIR names another folder to hold vg/ (see datasets/README.md)."
        )
    return folder / needed[0], split


def zero_shot_file(name: str | Path) -> Path | None:
    """Return the original's fixed zero-shot list, for a catalog name whose folder has it."""
    path = vg_folder() / ZERO_SHOT_FILE
    return path if is_catalog_name(name) and path.is_file() else None
