"""The cache folder, and the files that an option names."""

import os
from pathlib import Path

import platformdirs

from sgg.io.hashing import stamp


def cache_folder() -> Path:
    """Return $SGG_CACHE_DIR, or else `sgg` in the user's cache directory."""
    folder = os.environ.get("SGG_CACHE_DIR") or platformdirs.user_cache_dir("sgg")
    return Path(folder).expanduser().absolute()


def files_named(option: object) -> list[Path]:
    """Return the files that an option's value names, or the weights in a model's folder."""
    if isinstance(option, list | tuple):
        return [file for each in option for file in files_named(each)]
    if not isinstance(option, str) or not option:
        return []
    path = Path(os.path.expanduser(option))  # noqa: PTH111, as Path's raises on a stray ~
    if stamp(path) is None:
        return []
    return [path] if path.is_file() else sorted(path.glob("*.safetensors"))
