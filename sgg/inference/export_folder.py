"""The folder of an ONNX export: its files, and `export.json`, which describes them."""

import mmap
import os
import zlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from sgg.checkpoints.resolve import SHIPPED_WEIGHTS
from sgg.inference.postprocess import Thresholds
from sgg.io.guard import note_input
from sgg.io.text import read_json
from sgg.structures.errors import CheckpointError, DataError
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary

FORMAT_VERSION = 1
MANIFEST = "export.json"
WEIGHTS = "weights.bin"
GRAPHS = {protocol: f"{protocol}.onnx" for protocol in Protocol}
FILES = (MANIFEST, WEIGHTS, *GRAPHS.values())
NO_FEATURES = "an export computes no features. Leave out --features, or use the checkpoint."
AGAIN = "Copy the whole folder again, or run `sgg export` again."

Pixels = Annotated[int, Meta(ge=1)]


class Checksum(msgspec.Struct, frozen=True):
    """A file's length and its CRC-32, which is quick enough to check at every start."""

    bytes: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        if not (size := path.stat().st_size):
            return cls(0, 0)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return cls(size, zlib.crc32(data))


class Resizing(msgspec.Struct, frozen=True):
    """How an image is resized for the graphs, which normalise and pad it themselves."""

    short_side: Pixels
    longest_side: Pixels
    filter: Literal["Pillow's bilinear"] = "Pillow's bilinear"


class _Header(msgspec.Struct):
    format: Literal["sgg-export"]
    format_version: int


class Manifest(_Header):
    """The content of `export.json`: all that is needed, beside the graphs, to predict."""

    resizing: Resizing
    thresholds: Thresholds  # whose `min_object_score` is never None
    needs_pixels: bool
    has_attributes: bool
    classifies_boxes: bool  # whether the detector, and not the head, labels given boxes
    optimize_on_load: bool  # for a transformer on a CPU, that takes longer than a photo, for little
    files: dict[str, Checksum]
    spelling: dict[str, str]  # of --names, by the model's label
    renames: dict[str, str]  # the model's label for those of given boxes
    class_counts: tuple[int, int, int]  # a name that is deleted would shift all later ones
    vocabulary: Vocabulary

    @property
    def protocols(self) -> list[Protocol]:
        return [protocol for protocol, name in GRAPHS.items() if name in self.files]


def count_classes(vocabulary: Vocabulary) -> tuple[int, int, int]:
    """Return the numbers of labels, predicates and attributes."""
    return len(vocabulary.objects), len(vocabulary.predicates), len(vocabulary.attributes)


def find_export(source: str | Path) -> Path | None:
    """Return the export folder that `source` is, or is a file of. An incomplete one counts."""
    if source in SHIPPED_WEIGHTS:
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - it leaves an unknown user as typed
    if path.name in FILES and os.path.isfile(path):  # noqa: PTH113 - it never raises
        return path.parent
    names = (MANIFEST, *GRAPHS.values())
    return path if any(os.path.lexists(path / name) for name in names) else None


def read_manifest(folder: Path) -> Manifest:
    """Return an export's manifest, having checked that the files are there, at their full size.

    Raises:
        CheckpointError: if the export is incomplete or damaged, or has a newer format.
    """
    path = folder / MANIFEST
    if not path.is_file():
        raise CheckpointError(f"{folder}: is an incomplete export, as it lacks {MANIFEST}. {AGAIN}")
    try:
        if (version := read_json(path, _Header).format_version) > FORMAT_VERSION:
            raise CheckpointError(
                f"{path}: has format version {version}, and this sgg reads up to "
                f"{FORMAT_VERSION}. Upgrade sgg."
            )
        manifest = read_json(path, Manifest)
    except DataError as error:
        raise CheckpointError(f"{error} The export is damaged. {AGAIN}") from error
    if not manifest.protocols or not manifest.files.keys() <= {*FILES}:
        raise CheckpointError(f"{path}: is damaged, as 'files' does not list its graphs. {AGAIN}")
    if (counts := count_classes(manifest.vocabulary)) != manifest.class_counts:
        raise CheckpointError(
            f"{path}: is damaged, as 'vocabulary' has {counts} labels, predicates and attributes, "
            f"and the graphs have {manifest.class_counts}. {AGAIN}"
        )
    for name, checksum in manifest.files.items():
        note_input(file := folder / name)
        if not file.is_file():
            raise CheckpointError(f"{folder}: is an incomplete export, as it lacks {name}. {AGAIN}")
        if (size := file.stat().st_size) != checksum.bytes:
            raise CheckpointError(
                f"{file}: has {size:,} bytes, and {MANIFEST} says {checksum.bytes:,}. {AGAIN}"
            )
    return manifest


def verify_file(folder: Path, name: str, manifest: Manifest) -> None:
    """Raise a `CheckpointError` if one of the manifest's files has changed."""
    if name in manifest.files and Checksum.of(folder / name) != manifest.files[name]:
        raise CheckpointError(
            f"{folder / name}: is damaged, as its checksum is not that in {MANIFEST}. {AGAIN}"
        )
