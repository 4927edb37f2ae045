"""Every import of a private module in these tests. When a module moves, only this file changes."""

import json
from pathlib import Path

from sgg.cli.main import main
from sgg.config.legacy_keys import FIXED, IGNORED
from sgg.config.schema import DEFAULTS, OPEN_NODES
from sgg.experiments.run_ids import settings_digest
from sgg.formats import table_cache
from sgg.formats.base import ReadOptions, Source
from sgg.io.hashing import stamp

__all__ = ["DEFAULTS", "OTHER_KEYS", "adopt_parsed", "main", "run", "settings_digest"]

OTHER_KEYS = (*FIXED, *IGNORED, *OPEN_NODES)  # accepted, though they have no default


def run(command: str) -> int:
    """Run an `sgg` command in this process, and return its exit status."""
    return main(command.split())


def adopt_parsed(stored: Path, path: Path) -> None:
    """File the parsed-annotation cache entry in `stored` as that of the graph file `path`.

    An entry is keyed by absolute paths and change times, which no copy can keep.
    """
    (old_index,), (old_arrays,) = stored.glob("*.json"), stored.glob("*.npy")
    watched = {str(path): stamp(path)}
    entry = json.loads(old_index.read_bytes()) | {"watched": watched}
    index = table_cache._index_path(Source(path, ReadOptions()), "sized=False")
    index.parent.mkdir(parents=True, exist_ok=True)
    index.write_text(json.dumps(entry), "utf-8")
    old_arrays.rename(index.with_name(f"{index.stem}-{table_cache._hash(watched)}.npy"))
