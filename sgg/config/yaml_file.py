"""Reading a YAML file safely: no code runs, and aliases cannot make it huge."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sgg.io.guard import note_input
from sgg.structures.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_BYTES = 1 << 20
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()  # what text pasted from a web page is indented with


class _Loader(yaml.SafeLoader):
    """A safe loader that also reads the tuple tags of older yacs."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", yaml.SafeLoader.construct_sequence)


def parse_shipped_yaml(text: str) -> dict[Any, Any]:
    """Return the mapping of a YAML file that ships with sgg.

    libyaml is ten times as fast as `read_yaml`, but deep nesting crashes it: never give it a
    user's file.
    """
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def read_yaml(path: Path, *, as_yacs: bool = False) -> dict[Any, Any]:
    """Return a YAML file's mapping.

    Args:
        path: the file.
        as_yacs: accept an empty file and repeated keys with a warning, as yacs accepts them.

    Raises:
        ConfigError: the file is malformed or too large, or holds no mapping.
    """
    note_input(path)
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path}: is over 1 MB, so it is not a config. Give a YAML file.")
    try:
        loader = _Loader(path.read_bytes().replace(_NO_BREAK_SPACE, b" "))
        tree = None
        if (root := loader.get_single_node()) is not None:
            sizes: dict[yaml.Node, int] = {}
            _measure(root, sizes, path)
            for repeat in _repeated_keys(sizes):
                if not as_yacs:
                    raise ValueError(repeat)
                logger.warning("%s: %s, and only the last counts. Merge the two.", path, repeat)
            tree = loader.construct_document(root)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "").split())
        if isinstance(error, RecursionError):
            cause = "it holds itself, or is nested hundreds of levels deep"
        raise ConfigError(
            f"{path}: cannot be read as YAML in UTF-8 ({cause}). Correct it."
        ) from None
    if tree is None and as_yacs:
        logger.warning("%s: holds no settings, so all take their defaults.", path)
        return {}
    if not isinstance(tree, dict):
        raise ConfigError(f"{path}: is not a config. Write one `KEY: value` a line.")
    return tree


def _measure(node: yaml.Node, sizes: dict[yaml.Node, int], path: Path) -> int:
    """Return a lower bound on the size of a node with its aliases expanded. Raise if too large."""
    if node not in sizes:
        if isinstance(node, yaml.ScalarNode):
            size = len(node.value)
        else:
            entries = node.value if isinstance(node, yaml.MappingNode) else zip(node.value)
            size = sum(1 + _measure(part, sizes, path) for entry in entries for part in entry)
        if size > MAX_BYTES:
            raise ConfigError(
                f"{path}: line {node.start_mark.line + 1}: is over 1 MB once its aliases (*name) "
                "are written out, so it is not a config. Remove the aliases that repeat others."
            )
        sizes[node] = size
    return sizes[node]


def _repeated_keys(nodes: dict[yaml.Node, int]) -> Iterator[str]:
    """Yield each key that replaces an earlier one, as YAML lets a second `SOLVER:` do silently."""
    for mapping in (node for node in nodes if isinstance(node, yaml.MappingNode)):
        seen = set()
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    yield f"line {key.start_mark.line + 1}: {key.value} appears twice"
                seen.add(key.value)
