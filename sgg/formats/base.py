"""The `Format` interface, its registry, and the `Source` that a format reads from."""

import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, SupportsInt

import msgspec

from sgg.io.guard import note_input
from sgg.io.hashing import Stamp, stamp
from sgg.io.text import UTF8, open_text, read_json, read_records, read_start, read_text
from sgg.structures.errors import ConfigError, DataError, list_some
from sgg.structures.graph import SceneGraph
from sgg.structures.registry import Registry, WithOptions
from sgg.structures.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
VG_VAL_IMAGES = 5000
TEST_SIZE = (600, 1000)  # INPUT.MIN_SIZE_TEST and MAX_SIZE_TEST of the original's configs
_HEAD_CHARACTERS = 2**16
_TOP_LEVEL = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw])
_BINARY_STARTS = (b"\x89HDF", b"PK\x03\x04", b"\x80", b"\x89PNG", b"\xff\xd8\xff")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `sgg.read`."""

    split: str | None = None  # of a file that holds several; None reads them all
    images: Path | None = None  # the folder of the photos
    encoding: str = UTF8
    vocabulary: Vocabulary | None = None  # the names of a file that declares none
    decimal: str | None = None  # "." or ",", for a CSV whose numbers could mean either
    assumed_size: tuple[int, int] | None = None  # for boxes in fractions, with no photo at hand
    default_label: str | None = None  # for a graph file's objects that have no label
    # The short and longest side of custom_prediction.json's resized images; (0, 0) for none.
    test_size: tuple[int, int] = TEST_SIZE
    # For predictions that refer to their ground truth.
    ids_from: Path | None = None  # the annotations whose image ids and class numbers they use
    box_frame: int | None = None  # a vision-language model's boxes run from 0 to this on both axes
    sizes: Mapping[str, Any] | None = None  # each image's width and height, or else its photo
    # The rest is for the VG150 files.
    val_images: int = VG_VAL_IMAGES
    relations: bool = True  # leave out images without relations, before the validation cut
    overlapping_only: bool = False  # in the training split, only relations whose boxes overlap
    keep_all: bool = False  # cut the splits as `relations` does, but leave no image out

    def __post_init__(self) -> None:
        if min(self.test_size) < 1 and any(self.test_size):
            raise ConfigError(
                f"The test size is {self.test_size}. Give two sides in pixels, or 0 and 0."
            )


@dataclass(frozen=True)
class Fault:
    """One problem with one record of a data set. `kind` is a short name, such as "malformed"."""

    kind: str
    file: str
    record: str
    message: str

    def __str__(self) -> str:
        return f"{self.file}: {self.record}: {self.message}"


def raise_faults(faults: Sequence[Fault]) -> None:
    """Raise one DataError for all of `faults`, if there are any."""
    if len(faults) == 1:
        raise DataError(str(faults[0]))
    if faults:
        listed = list_some(faults, max_count=20, separator="\n  ")
        raise DataError(f"{len(faults)} faults (`sgg data check` lists them all):\n  {listed}")


@dataclass(eq=False)
class Source:
    """The file that a `Format` reads, with methods to report bad records.

    Attributes:
        path: the file.
        options: the options of `sgg.read`, such as `split`, `images` and `encoding`.
        counts: how often the reader left out or changed something, by description.
    """

    path: Path
    options: ReadOptions = field(default_factory=ReadOptions)
    faults: list[Fault] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # what was left out or changed
    # For an image that lost a faulty relation, where the file has those that remain.
    relation_rows: dict[str, list[int]] = field(default_factory=dict)
    watched: dict[str, Stamp] = field(default_factory=dict)  # what the result depends on
    warnings: dict[str, Fault] = field(default_factory=dict)  # the first of each kind
    is_quiet: bool = False  # whether the caller shows the warnings itself

    def fault(self, kind: str, record: str, message: str) -> None:
        """Report a bad record. All faults are raised together once the file has been read.

        Args:
            kind: a short name for the problem, such as "malformed".
            record: where it is, such as "line 3, image 7".
            message: the cause, and how to fix it.
        """
        self.faults.append(Fault(kind, str(self.path), record, message))

    def warn(self, kind: str, record: str, message: str) -> None:
        """Warn of a record that is valid but suspicious. Only the first of each kind is logged.

        Args:
            kind: a short name for the problem.
            record: where it is, such as "line 3, image 7".
            message: the cause, and how to fix it.
        """
        if kind not in self.warnings:
            self.warnings[kind] = Fault(kind, str(self.path), record, message)
            if not self.is_quiet:
                logger.warning("%s", self.warnings[kind])

    def count(self, what: str, number: SupportsInt = 1) -> None:
        """Count something that the reader left out or changed. The totals are logged at the end.

        Args:
            what: a description, such as "relations left out for having no label".
            number: how many to add.
        """
        if int(number):
            self.counts[what] += int(number)

    def watch(self, path: Path | str) -> None:
        """Declare that the graphs depend on another file, so that a change invalidates the cache.

        Args:
            path: the file. It need not exist.
        """
        if str(path) not in self.watched:
            self.watched[str(path)] = stamp(path)
            note_input(path)

    @cached_property
    def folder(self) -> Path:
        """The absolute path of the file's folder."""
        return self.path.parent.resolve()

    def beside(self, *names: str) -> Path | None:
        """Return the first of these files that exists in the same folder, or None."""
        for name in names:
            self.watch(self.folder / name)
            if os.path.isfile(self.folder / name):  # noqa: PTH113 - pathlib raises on a long name
                return self.folder / name
        return None

    def require_beside(self, name: str, lacking: str) -> Path:
        """Return a file that must exist in the same folder.

        Args:
            name: the file's name.
            lacking: what it provides, for the error message, such as "class names".

        Raises:
            DataError: there is no such file.
        """
        if path := self.beside(name):
            return path
        raise DataError(f"{self.path}: holds no {lacking}. Put its {name} beside it.")

    def json(self, cls: Any, path: Path | None = None) -> Any:
        """Parse the file, or another `path`, as JSON, and validate it as the type `cls`."""
        return read_json(path or self.path, cls, self.options.encoding)

    def records(self, path: Path | None = None) -> list[msgspec.Raw]:
        """Return the undecoded records of a JSON list, a JSON Lines file or a single object."""
        return read_records(path or self.path, self.options.encoding)

    @cached_property
    def magic(self) -> bytes:
        """The file's first 8 bytes."""
        return b"" if self.path.is_dir() else read_start(self.path, 8)

    @property
    def is_binary(self) -> bool:
        """Whether the file begins as an HDF5, zip, pickle, PNG or JPEG file does."""
        return self.magic.startswith(_BINARY_STARTS)

    @cached_property
    def head(self) -> str:
        """The first 65,536 characters, without leading white space; empty for a binary file."""
        if self.is_binary or not self.magic:
            return ""
        with open_text(self.path, self.options.encoding) as stream:
            return stream.read(_HEAD_CHARACTERS).lstrip()

    @cached_property
    def outline(self) -> "Outline":
        """The top level of a JSON file, for format detection."""
        if not self.head.startswith(("{", "[")):
            return Outline()
        try:
            text = read_text(self.path, self.options.encoding)
            top, *others = _TOP_LEVEL.decode_lines(text)
            if others:
                return Outline(first_item=msgspec.json.decode(msgspec.json.encode(top)))
            if isinstance(top, list):
                return Outline(first_item=msgspec.json.decode(top[0]) if top else None)
            small = (entry for entry in top.values() if len(entry) < _HEAD_CHARACTERS * 16)
            first_value = msgspec.json.decode(next(small, b"null"))
            mappings = frozenset(key for key, raw in top.items() if memoryview(raw)[:1] == b"{")
            return Outline(frozenset(top), first_value, mappings=mappings)
        except (msgspec.DecodeError, RecursionError) as error:
            return Outline(error=error)


@dataclass(frozen=True)
class Outline:
    """The top level of a JSON file."""

    keys: frozenset[str] = frozenset()  # if the file is an object
    first_value: Any = None  # likewise
    first_item: Any = None  # if it is a list, or JSON Lines
    error: Exception | None = None  # if it is broken
    mappings: frozenset[str] = frozenset()  # those of `keys` whose value is an object too

    @property
    def item_keys(self) -> frozenset[str]:
        """The keys of the first record, which may be the only one and have no list around it."""
        return frozenset(self.first_item) if isinstance(self.first_item, dict) else self.keys


Splits = Mapping[str, Iterable[SceneGraph]]


@dataclass(frozen=True)
class Contents:
    """What `Format.read` returns.

    Args:
        graphs: the graphs, with absolute image paths. They are iterated once.
        vocabulary: the class names that the file declares, if any.
    """

    graphs: Iterable[SceneGraph]
    vocabulary: Vocabulary | None = None


class Format(WithOptions, ABC):
    """The base class of data formats. A format recognises a file and reads its graphs.

    Attributes:
        usual_names: glob patterns that find the file when the user names its folder.
        priority: formats with a higher priority are asked first whether they recognise a file.
        parsed_whole: whether reading parses the whole file at once. `sgg.read` then parses it
            only once, and keeps the graphs in a table.
    """

    usual_names: ClassVar[tuple[str, ...]] = ()
    priority: ClassVar[int] = 0
    parsed_whole: ClassVar[bool] = False

    @abstractmethod
    def recognises(self, source: Source) -> bool:
        """Return whether the file is in this format, usually from `source.head`."""

    @abstractmethod
    def read(self, source: Source) -> Contents:
        """Return the file's graphs, and the vocabulary that it declares.

        Args:
            source: the file. Report each bad record with `source.fault`, and continue.

        Raises:
            DataError: the file as a whole is unusable.
        """

    def spans_folder(self, source: Source) -> bool:
        """Return whether a folder as a whole is one data set, such as a file for each image."""
        return False

    def splits(self, source: Source) -> tuple[str, ...]:
        """Return the names of the splits, for a file that holds several."""
        return ()


class WritableFormat(Format):
    """The base class of formats that can also be written.

    Attributes:
        suffixes: an output whose name ends in one of these gets this format without `--to`.
        needs_sizes: whether `sgg data convert` must read missing image sizes from the image files.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    needs_sizes: ClassVar[bool] = True

    def outputs(self, path: Path) -> tuple[Path, ...]:
        """Return the annotation files that writing to `path` makes."""
        return (path,)

    @abstractmethod
    def write(self, path: Path, splits: Splits, vocabulary: Vocabulary | None) -> None:
        """Write all of the splits. If that fails, leave no partial file behind.

        Args:
            path: the file or folder that the user named.
            splits: the graphs, by the name of their split.
            vocabulary: the class names, if the graphs' source has a list of them.

        Raises:
            DataError: the format cannot hold one of the graphs.
            OutputError: a file cannot be written.
        """


FORMATS: Registry[type[Format]] = Registry(
    "format", of_models=False, packages=("sgg.formats.builtin", "sgg.formats.legacy")
)
