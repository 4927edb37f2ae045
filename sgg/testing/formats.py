"""The contract of a file format, checked on a sample file."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sgg.formats.api import FORMATS, read, write
from sgg.formats.base import Source, WritableFormat
from sgg.formats.builtin.graph_file import encode_line
from sgg.structures.errors import SggError
from sgg.structures.graph import SceneGraph
from sgg.testing.harness import require

_ROUNDING = 1.0  # pixels, for a format that stores whole numbers or shares


def check_format(name: str, sample: str | Path) -> None:
    """Check that a registered format keeps the contract of `Format`.

    The check covers:

    - recognising `sample`, and neither claiming nor failing on other kinds of file;
    - reading the same graphs each time, directly and through the cache, with absolute image paths;
    - for a format that writes, reading back what it wrote, with boxes within one pixel.

    Args:
        name: the format's registered name.
        sample: a valid file in that format, with at least one graph.

    Raises:
        AssertionError: if the format breaks the contract. The message says how.
        SggError: if the name is unknown, or the sample cannot be read.
    """
    cls, source = FORMATS[name], read(sample)
    require(
        source.format_name == name,
        f"{name} must recognise {sample} before {source.format_name} does.",
    )
    graphs = list(source)
    require(graphs, f"{name} must read a graph from {sample}.")
    require(_lines(read(sample)) == _lines(graphs), f"{name} must give the same graphs each time.")
    require(_same(source.table(), graphs), f"{name} must give graphs that survive the cache.")
    require(
        all(g.image is None or g.image.is_absolute() for g in graphs),
        f"{name} must give absolute paths.",
    )

    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, "other.jsonl")
        write(other, graphs)
        require(
            read(other).format_name == "graphs", f"{name} must not take a graph file for its own."
        )
        for content in (b"", b"\x89PNG\r\n\x1a\n", b"[]", b"some words\n"):
            other.write_bytes(content)
            try:
                cls().recognises(Source(other))
            except Exception as error:
                require(
                    isinstance(error, SggError), f"{name} must not fail on a file of {content!r}."
                )
        if issubclass(cls, WritableFormat):
            copy = Path(folder, "copy", Path(sample).name)
            write(copy, graphs, to=name)
            require(_same(read(copy), graphs), f"{name} must read back the graphs that it writes.")


def _lines(graphs: Iterable[SceneGraph]) -> list[bytes]:
    return [encode_line(graph, Path.cwd()) for graph in graphs]


def _same(found: Iterable[SceneGraph], expected: list[SceneGraph]) -> bool:
    """Return whether the graphs are equal, up to the order of their rows and rounding."""
    found = list(found)
    return len(found) == len(expected) and all(
        sorted(a.labels) == sorted(b.labels)
        and sorted(a.triplets()) == sorted(b.triplets())
        and np.allclose(np.sort(a.boxes, 0), np.sort(b.boxes, 0), atol=_ROUNDING)
        for a, b in zip(found, expected, strict=True)
    )
