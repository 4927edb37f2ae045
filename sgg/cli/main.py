"""The `sgg` command: picks a command's module, and turns errors into messages."""

import argparse
import atexit
import gc
import importlib
import io
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

from sgg.cli.hints import reword
from sgg.io.guard import guarded_command, note_input
from sgg.structures.errors import Stopped, explain_failure
from sgg.structures.garbage import paused_gc
from sgg.structures.registry import load_plugin

# Each is a module of this package with `add_arguments(parser)` and `run(args) -> int`.
# Only the chosen one is imported, so that `sgg --help` and `sgg score` never load torch.
COMMANDS = {
    "predict": "predict the scene graphs of images or videos",
    "track": "link any detections in the frames of a video into tracks",
    "draw": "draw saved predictions or ground truth, with a page to browse them",
    "search": "find the graphs that an English sentence describes",
    "export": "write a model as ONNX, to run without PyTorch",
    "train": "train a relation model, or a detector",
    "test": "test a trained model",
    "fit": "train a model on a data set, with no config to write",
    "table": "train, test and tabulate an experiment's heads, methods and seeds",
    "demo": "train and test a small model on synthetic scenes",
    "score": "score any model's predictions against the ground truth",
    "compare": "compare models' scores, with confidence intervals",
    "data": "check a data set, summarise it, or convert it",
    "fetch": "download data or models in advance, for offline machines",
    "env": "show versions, devices, and which native kernels are loaded",
}
_PLUGINS = (
    "Every command takes --plugin FILE (or a module's name) for parts of your own, and "
    "--plugin-option NAME.OPTION VALUE for the options of such a metric or format."
)

BAD_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit status."""
    if argv is None:  # the process ends with the command, so its last collection is wasted
        atexit.register(gc.freeze)
    if sys.stdout is None:  # it was closed
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(io.FileIO(os.devnull, "w")))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or pipe gets UTF-8 on any system; a terminal gets escapes for what it cannot show.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    logger = logging.getLogger("sgg")
    console = logging.StreamHandler()
    words = sys.argv[1:] if argv is None else list(argv)
    console.setFormatter(_ConsoleFormatter(next((w for w in words if w in COMMANDS), "")))
    logger.addHandler(console)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    usual_hook, threading.excepthook = threading.excepthook, _report_from_thread
    try:
        with guarded_command(), _flushed_output():
            with paused_gc():
                args = _parse(words)
            return args.run(args)
    except Stopped as stopped:
        return stopped.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader left, as `head` does
        return 1
    except Exception as error:
        if (message := explain_failure(error)) is None:
            raise
        logger.error("%s", message)
        return BAD_INPUT
    finally:
        threading.excepthook = usual_hook
        logger.removeHandler(console)


@contextmanager
def _flushed_output() -> Iterator[None]:
    """Write what is left for standard output while a failure can still be explained."""
    try:
        yield
    finally:
        earlier = sys.exception()
        try:
            sys.stdout.flush()
        except OSError as error:
            # Without this, Python complains once more on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if earlier is None or isinstance(earlier, OSError | SystemExit):
                raise OSError(error.errno, error.strerror, "Standard output") from None


def _report_from_thread(failure: threading.ExceptHookArgs) -> None:
    """Explain a failure in a library's thread, as when TensorBoard's writer fills the disk."""
    if message := failure.exc_value and explain_failure(failure.exc_value):
        logging.getLogger("sgg").error("%s", message)
    else:
        threading.__excepthook__(failure)


def plugin_parser() -> argparse.ArgumentParser:
    """Return the parser of the plug-in options, which every command takes."""
    parser = argparse.ArgumentParser(prog="sgg", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE")
    parser.add_argument(
        "--plugin-option", action="append", default=[], nargs=2, metavar=("NAME.OPTION", "VALUE")
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parse the command line. Plug-ins load first, since the arguments may name their parts."""
    plugged, argv = plugin_parser().parse_known_args(argv)
    for source in plugged.plugin:
        load_plugin(source)
        note_input(os.path.expanduser(source))  # noqa: PTH111

    parser = argparse.ArgumentParser("sgg", description="Scene-graph detection.", epilog=_PLUGINS)
    parser.add_argument("--version", action="version", version=f"sgg {version('sgg')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_PLUGINS
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"sgg.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    if "plugin_options" in args:  # the command loads further plug-ins, which these may be for
        args.plugin_options = dict(plugged.plugin_option)
    elif plugged.plugin_option:
        from sgg.evaluation.plugin_options import set_options  # `sgg --help` needs no NumPy

        set_options(dict(plugged.plugin_option))
    return args


class _ConsoleFormatter(logging.Formatter):
    def __init__(self, command: str) -> None:
        super().__init__()
        self._command = command

    def format(self, record: logging.LogRecord) -> str:
        if record.levelno < logging.WARNING:
            return super().format(record)
        return f"{record.levelname.lower()}: {reword(super().format(record), self._command)}"
