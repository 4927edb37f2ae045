"""The wording of a cure in a command that lacks the flag or the key that a shared message names."""

import re

# The commands that take a config have few reading flags, but converting once serves them all.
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
    """Return the message with what `command` takes. Text in backquotes stays as it is."""
    instead = _INSTEAD.get(command, {})
    return _NAME.sub(lambda found: instead.get(found[0], found[0]), message)
