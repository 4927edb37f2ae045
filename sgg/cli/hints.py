"""Adapting the hint of an error or a warning to the command that prints it.

A reader's message names a flag of `sgg data`, and the engine's names a config key. Neither knows
which command runs, and that command may have another flag or key for the same thing.
"""

import re

# The commands that take a config have few reading flags. For the others, convert the data first.
_CONFIGURED = {
    "--val-images": "DATASETS.VG_VAL_IMAGES",
    "--vocabulary": "DATASETS.VOCABULARY",
} | {flag: f"`sgg data convert {flag}`" for flag in ("--assume-size", "--box-frame", "--test-size")}
_OWN_FOLDER = {"OUTPUT_DIR": "--out"}
_INSTEAD = {
    "train": _CONFIGURED,
    "test": _CONFIGURED,
    "fit": _CONFIGURED | _OWN_FOLDER,
    "table": _CONFIGURED | _OWN_FOLDER | {"--config-file": "`config` in the experiment's file"},
    "demo": _OWN_FOLDER,
}
_NAME = re.compile(r"`[^`]*`|(?<![\w/.-])(?:--[a-z][a-z-]*|(?<=another )OUTPUT_DIR)(?![\w/-])")


def reword(message: str, command: str) -> str:
    """Return the message with the flags and keys of `command`. Text in backquotes is kept."""
    instead = _INSTEAD.get(command, {})
    return _NAME.sub(lambda found: instead.get(found[0], found[0]), message)
