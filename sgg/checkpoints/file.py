"""Reading and writing checkpoint files, ours and the original's, and the plug-ins they need."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgg.checkpoints.resolve import resolve_checkpoint
from sgg.compat.tensor_names import is_attribute_head, is_relation_tensor, never_labelled
from sgg.config.build.detector import DETECTORS
from sgg.config.build.heads import HEADS
from sgg.config.load import check_settings, read_config_file
from sgg.config.schema import DEFAULTS, METHOD, PREDICTOR, Settings
from sgg.debias import DEBIAS_METHODS
from sgg.evaluation.rules import DETECTION
from sgg.io.atomic import atomic_path
from sgg.io.torch_files import check_sums, load_torch_file
from sgg.structures.errors import CheckpointError
from sgg.structures.protocol import Protocol
from sgg.structures.registry import Registry, is_plugged_in, plugin_source
from sgg.structures.vocabulary import Vocabulary

_REGISTRIES: dict[str, Registry[Any]] = {
    PREDICTOR: HEADS,
    METHOD: DEBIAS_METHODS,
    "MODEL.DETECTOR.NAME": DETECTORS,
}


def named_parts(settings: Settings) -> dict[str, type]:
    """Return the classes of the head, the debiasing method and the detector, by their keys."""
    names = DEFAULTS | settings
    return {key: parts[names[key]] for key, parts in _REGISTRIES.items() if names[key] in parts}


def plugged_parts(settings: Settings) -> dict[str, type]:
    """Return those of `named_parts` that come from plug-ins."""
    return {key: part for key, part in named_parts(settings).items() if is_plugged_in(part)}


FORMAT = "sgg-checkpoint"
FORMAT_VERSION = 1
ALL_TASKS = (DETECTION, *map(str, Protocol))


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The content of a checkpoint file. The original's have no `settings` and no `vocabulary`."""

    path: Path
    tensors: dict[str, Tensor]
    settings: Settings | None = None
    vocabulary: Vocabulary | None = None  # also None for a task without scene graphs
    tasks: tuple[str, ...] = ALL_TASKS  # those for which every layer has been trained
    training: dict[str, Any] = field(default_factory=dict)  # what resuming needs
    predicate_counts: tuple[float, ...] | None = None  # training pairs of each predicate
    plugins: dict[str, str] = field(default_factory=dict)  # the source of each plug-in part, by key

    @property
    def is_original(self) -> bool:
        return self.settings is None

    @property
    def has_attributes(self) -> bool:
        if self.settings is None:
            return any(map(is_attribute_head, self.tensors))
        return bool(self.settings.get("MODEL.ATTRIBUTE_ON"))

    def saved_settings(self) -> Settings | None:
        """Return its settings. The original's are in a `config.yml` beside it, if there is one."""
        beside = self.path.with_name("config.yml")
        return read_config_file(beside) if self.is_original and beside.is_file() else self.settings

    def is_detector_tensor(self, name: str) -> bool:
        """Return whether a name of `tensors` is the detector's."""
        return not is_relation_tensor(name) if self.is_original else name.startswith("detector.")

    def require_plugins(self) -> None:
        """Raise a `CheckpointError` unless the plug-ins that it names are loaded already."""
        names = self.settings or {}
        absent = [
            f"the {registry.kind} {names[key]!r} of the plug-in {self.plugins[key]}"
            for key, registry in _REGISTRIES.items()
            if key in self.plugins and names[key] not in registry
        ]
        if absent:
            raise CheckpointError(
                f"{self.path}: needs {' and '.join(absent)}. Add --plugin with its file, or "
                "install its package. In Python, call sgg.plugins.load_plugin(file) first."
            )


def write_checkpoint(checkpoint: Checkpoint) -> None:
    """Write a checkpoint to its `path`, atomically."""
    parts = plugged_parts(checkpoint.settings or {})
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "config": checkpoint.settings,
        "vocabulary": checkpoint.vocabulary and asdict(checkpoint.vocabulary),
        "tasks": checkpoint.tasks,
        "model": checkpoint.tensors,
        "training": checkpoint.training,
        "predicate_counts": checkpoint.predicate_counts,
        "plugins": {key: Path(plugin_source(part)).name for key, part in parts.items()},
    }
    with atomic_path(checkpoint.path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch hides a full disk behind its own failure to finish the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def open_checkpoint(source: str | Path) -> Checkpoint:
    """Resolve and read a checkpoint, and check that the plug-ins it needs are loaded."""
    checkpoint = read_checkpoint(resolve_checkpoint(source))
    checkpoint.require_plugins()
    return checkpoint


def read_checkpoint(path: Path) -> Checkpoint:
    """Return the content of a checkpoint file, ours or the original's. No code in it is run.

    Raises:
        CheckpointError: if the file is damaged, is no checkpoint, or has a newer format.
    """
    content = load_torch_file(path)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return _original(path, content)
    check_sums(path)
    if content["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path}: has format version {content['format_version']}, and this sgg reads up to "
            f"{FORMAT_VERSION}. Upgrade sgg."
        )
    return Checkpoint(
        path,
        content["model"],
        check_settings(content["config"], f"The config in {path}"),
        content["vocabulary"] and Vocabulary(**content["vocabulary"]),
        content["tasks"],
        content["training"],
        content.get("predicate_counts"),
        content.get("plugins", {}),
    )


def _original(path: Path, content: Any) -> Checkpoint:
    tensors = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise CheckpointError(
            f"{path}: is not a checkpoint, as it holds no table of named tensors. "
            "Give a file such as model_final.pth."
        )
    training = {key: content[key] for key in ("iteration", "optimizer") if key in content}
    tasks = (DETECTION, str(Protocol.PREDCLS)) if never_labelled(tensors) else ALL_TASKS
    return Checkpoint(path, dict(tensors), tasks=tasks, training=training)
