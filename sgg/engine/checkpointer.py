"""Saving, restoring, pruning and rolling back a training run's checkpoints."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from sgg.checkpoints.file import Checkpoint, read_checkpoint, write_checkpoint
from sgg.checkpoints.resolve import (
    FINAL,
    POINTER,
    numbered_checkpoints,
    pointed_checkpoint,
    run_checkpoints,
)
from sgg.engine.solver import Plateau, Schedule
from sgg.engine.step import TrainStep
from sgg.io.atomic import atomic_path, write_text
from sgg.io.guard import claim, is_claimed, reading_outputs
from sgg.runtime.distributed import sharded_modules, sharded_state
from sgg.runtime.world import DistContext
from sgg.structures.errors import CheckpointError

logger = logging.getLogger(__name__)

BEST = "model_best.pth"


@dataclass
class Progress:
    """How far a run has come."""

    step: int = 0  # steps done, skipped ones included
    skipped: int = 0
    bad_in_a_row: int = 0
    proven: int = 0  # the last step whose weights gave a finite loss in the next
    validated: int = 0  # the step of the last periodic validation
    inherited: int = 0  # steps that the original took, whose checkpoints are never removed
    best_score: float = -1.0


@dataclass
class Checkpointer:
    """Saves and restores the weights, the optimizer, the schedule and the progress of a run.

    Every process calls every method. Each writes its shard of the sharded modules to a new folder,
    and the checkpoint that names those files is written last, so a kill never mixes two saves.
    """

    folder: Path
    template: Checkpoint  # all that a checkpoint holds besides the weights and the training state
    train_step: TrainStep
    schedule: Schedule
    world: DistContext
    keep: int  # how many numbered checkpoints; 0 keeps all
    progress: Progress = field(default_factory=Progress)
    saved_step: int = 0
    _finished_step: int | None = None  # the step of the final checkpoint, if one was resumed

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore all but the replicated weights, which the task has loaded."""
        state, optimizer = checkpoint.training, self.train_step.optimizer
        if checkpoint.is_original:
            self._resume_original(state)
        elif "progress" in state:
            self.progress = Progress(**state["progress"])
            self.schedule.plateau = Plateau(**state["plateau"])
            moments = deepcopy(state["optimizer"] | self._load_shards(checkpoint))
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            if state["scaler"]:
                self.train_step.scaler.load_state_dict(state["scaler"])
        self.saved_step = self.progress.step
        if checkpoint.is_original or checkpoint.path.name == FINAL:
            self._finished_step = self.progress.step
        logger.info("Resuming from %s, after step %d.", checkpoint.path, self.progress.step)

    def note_good_step(self) -> None:
        """Record a finite step. Old checkpoints are deleted once the newest has given one."""
        self.progress.bad_in_a_row = 0
        self.progress.proven = self.progress.step - 1
        if self.progress.proven == self.saved_step:
            self._prune()

    def save_if_best(self, score: float) -> None:
        if score > self.progress.best_score:
            self.progress.best_score = score
            self._write(self.folder / BEST, {})
            self.world.barrier()

    def save_numbered(self) -> None:
        if self.progress.step != self.saved_step:
            self._save(self.folder / f"model_{self.progress.step:07d}.pth")

    def save_final(self) -> None:
        if self.progress.step != self._finished_step:
            self._save(self.folder / FINAL)
            self._prune()

    def roll_back(self) -> Path | None:
        """Rename the checkpoints after the last that gave a finite loss, and return that one."""
        if not self.world.is_main:
            return None
        for path in numbered_checkpoints(self.folder):
            if _step_of(path) > self.progress.proven:
                path.replace(path.with_suffix(".diverged"))
        for path in filter(Path.is_file, run_checkpoints(self.folder)):
            _point_at(path)
            is_unproven = (self._finished_step or 0) > self.progress.proven
            return None if path.name == FINAL and is_unproven else path
        (self.folder / POINTER).unlink(missing_ok=True)
        return None

    def _save(self, path: Path) -> None:
        state = {
            "progress": asdict(self.progress),
            "plateau": asdict(self.schedule.plateau),
            "optimizer": self.train_step.optimizer.state_dict()["state"],
            "scaler": self.train_step.scaler.state_dict(),
        }
        self._write(path, self.template.training | state)
        if self.world.is_main:
            mark_newest(path)
        self.saved_step = self.progress.step
        self.world.barrier()

    def _write(self, path: Path, state: dict[str, Any]) -> None:
        model, shards = self.train_step.model, None
        shard = sharded_state(model)
        tensors = {name: t for name, t in model.state_dict().items() if name not in shard}
        if shard:
            for index, name in self._sharded_parameters():
                moments = state.get("optimizer", {}).pop(index, {})
                shard |= {f"{name}/{kind}": value for kind, value in moments.items()}
            shards = path.with_suffix(f".{self.world.gather(uuid4().hex[:8])[0]}.shards")
            own = f"{shards.name}/{self.world.rank}.pth"
            write_checkpoint(Checkpoint(self.folder / own, shard, self.template.settings, tasks=()))
            state["shards"] = self.world.gather(own)
        if self.world.is_main:
            write_checkpoint(replace(self.template, path=path, tensors=tensors, training=state))
            for replaced in set(self.folder.glob(f"{path.stem}.*.shards")) - {shards}:
                shutil.rmtree(replaced)

    def _load_shards(self, checkpoint: Checkpoint) -> dict[int, dict[str, Any]]:
        """Load the sharded modules, and return their optimizer state by parameter index."""
        files = _shard_files(checkpoint)
        loaded: dict[str, Any] = {}
        for prefix, module in sharded_modules(self.train_step.model).items():
            if len(files) == self.world.size:
                shard = _read_shard(files[self.world.rank], prefix)
            else:
                shard = module.reshard(_read_shard(file, prefix) for file in files)
            module.load_state_dict({key: value for key, value in shard.items() if "/" not in key})
            loaded |= {prefix + key: value for key, value in shard.items()}
        return {index: _below(f"{name}/", loaded) for index, name in self._sharded_parameters()}

    def _sharded_parameters(self) -> Iterator[tuple[int, str]]:
        """Yield the index in the optimizer's state, and the name, of each sharded parameter."""
        model, groups = self.train_step.model, self.train_step.optimizer.param_groups
        names, sharded = {t: name for name, t in model.named_parameters()}, sharded_state(model)
        for index, tensor in enumerate(t for group in groups for t in group["params"]):
            if names[tensor] in sharded:
                yield index, names[tensor]

    def _prune(self) -> None:
        if not self.world.is_main:
            return
        own = range(self.progress.inherited + 1, self.saved_step + 1)
        numbered = [path for path in numbered_checkpoints(self.folder) if _step_of(path) in own]
        for path in numbered[: -self.keep]:
            path.unlink()
        for shards in self.folder.glob("model_*.shards"):  # also those of a save that was killed
            owner = self.folder / shards.name.partition(".")[0]
            if not any(owner.with_suffix(suffix).exists() for suffix in (".pth", ".diverged")):
                shutil.rmtree(shards)

    def _resume_original(self, state: dict[str, Any]) -> None:
        step = int(state.get("iteration", 0))
        self.progress = Progress(step=step, proven=step, validated=step, inherited=step)
        if groups := state.get("optimizer", {}).get("param_groups"):
            self.schedule.infer_reductions(step, groups[0]["lr"])
        logger.warning("This checkpoint is the original's, so momentum starts again from zero.")


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the newest checkpoint that can be read with all its shards, or None for a new run.

    Raises:
        CheckpointError: if the folder has checkpoints, and none can be read.
    """
    candidates = run_checkpoints(folder)
    for path in candidates:
        try:
            checkpoint = read_checkpoint(path)
            for file in _shard_files(checkpoint):
                read_checkpoint(file)
            return checkpoint
        except CheckpointError as error:
            if path == candidates[-1]:
                raise CheckpointError(
                    f"{error}\nThere is no earlier checkpoint to resume from. To start again, "
                    "choose another OUTPUT_DIR."
                ) from error
            logger.warning("%s Falling back to the checkpoint before it.", error)
    return None


def mark_newest(path: Path) -> None:
    """Make a checkpoint that has just been written the one that the run resumes from."""
    _point_at(path)
    logger.info("Saved %s.", path)


def back_up_original_files(folder: Path) -> None:
    """Copy the two files of the original's run that resuming it will replace."""
    for path in (folder / "config.yml", folder / FINAL):
        copy = path.with_suffix(f".original{path.suffix}")
        if path.is_file() and not copy.exists():
            with atomic_path(copy) as partial:
                shutil.copyfile(path, partial)
            claim(path)


def claim_checkpoints(folder: Path) -> None:
    """Tell the guard that a resumed run's pointer and weights are its own, as after copying it."""
    if (pointed := pointed_checkpoint(folder)) and pointed.suffix == ".pth":
        claim(folder / POINTER)
    for path in (folder / FINAL, folder / BEST):
        with suppress(CheckpointError), reading_outputs():
            if not is_claimed(path) and not read_checkpoint(path).is_original:
                claim(path)


def _shard_files(checkpoint: Checkpoint) -> list[Path]:
    return [checkpoint.path.parent / name for name in checkpoint.training.get("shards", ())]


def _read_shard(file: Path, prefix: str) -> dict[str, Any]:
    return _below(prefix, read_checkpoint(file).tensors)


def _below(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def _point_at(path: Path) -> None:
    write_text(path.with_name(POINTER), str(path.absolute()))


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("model_"))
