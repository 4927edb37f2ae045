"""Saving, pruning and rolling back a training run's checkpoints, and tracking its progress."""

import logging
import shutil
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sgg.checkpoints.file import Checkpoint, write_checkpoint
from sgg.checkpoints.resolve import FINAL, POINTER, numbered_checkpoints, run_checkpoints
from sgg.engine.run_folder import BEST
from sgg.engine.solver import Plateau, Schedule
from sgg.engine.step import TrainStep
from sgg.io.atomic import atomic_path, write_text
from sgg.tasks.scene_graph.eval_loop import EvalLoop

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    step: int = 0  # steps done, skipped ones included
    skipped: int = 0
    bad_in_a_row: int = 0
    proven: int = 0  # the last step whose weights went on to give a finite loss
    validated: int = 0  # the step of the last periodic validation
    inherited: int = 0  # steps that the original took, whose checkpoints are never removed
    best_score: float = -1.0


class Checkpointer:
    """`template` holds all that goes into a checkpoint besides the weights and the live state."""

    def __init__(
        self, eval_loop: EvalLoop, template: Checkpoint, schedule: Schedule, train_step: TrainStep
    ) -> None:
        self._model, self._world, self._template = eval_loop.model, eval_loop.world, template
        self._schedule, self._train_step = schedule, train_step
        self._folder = Path(eval_loop.config.OUTPUT_DIR)
        self._keep = eval_loop.config.SOLVER.KEEP_CHECKPOINTS
        self._finished_step: int | None = None  # at which the folder needs no new final checkpoint
        self.progress = Progress()
        self.saved_step = 0

    def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.training
        if checkpoint.is_original:
            self._resume_original(state)
        elif "progress" in state:
            self.progress = Progress(**state["progress"])
            self._schedule.plateau = Plateau(**state["plateau"])
            optimizer = self._train_step.optimizer
            optimizer.load_state_dict(
                optimizer.state_dict() | {"state": deepcopy(state["optimizer"])}
            )
            if state["scaler"]:
                self._train_step.scaler.load_state_dict(state["scaler"])
        self.saved_step = self.progress.step
        if checkpoint.is_original or checkpoint.path.name == FINAL:
            self._finished_step = self.progress.step
        logger.info("Going on from %s, after step %d.", checkpoint.path, self.progress.step)

    def note_good_step(self) -> None:
        """Older checkpoints go only once the newest has proved itself: finite can still be wild."""
        self.progress.bad_in_a_row = 0
        self.progress.proven = self.progress.step - 1
        if self.progress.proven == self.saved_step:
            self._prune()

    def note_score(self, score: float) -> None:
        self.progress.validated = self.progress.step
        if score > self.progress.best_score:
            self.progress.best_score = score
            if self._world.is_main:
                write_checkpoint(self._checkpoint(BEST, {}))
            self._world.barrier()

    def save_numbered(self) -> None:
        if self.progress.step != self.saved_step:
            self._save(f"model_{self.progress.step:07d}.pth")

    def save_final(self) -> None:
        if self.progress.step != self._finished_step:
            self._save(FINAL)
            self._prune()

    def fall_back(self) -> Path | None:
        """Make the last proven checkpoint the one that a run goes on from, and return it."""
        proven = self.progress.proven
        kept = roll_back(self._folder, proven) if self._world.is_main else None
        return None if kept and kept.name == FINAL and (self._finished_step or 0) > proven else kept

    def _save(self, name: str) -> None:
        if self._world.is_main:
            state = self._template.training | {
                "progress": asdict(self.progress),
                "plateau": asdict(self._schedule.plateau),
                "optimizer": self._train_step.optimizer.state_dict()["state"],
                "scaler": self._train_step.scaler.state_dict(),
            }
            save_as_newest(self._checkpoint(name, state))
        self.saved_step = self.progress.step
        self._world.barrier()

    def _prune(self) -> None:
        if self._world.is_main:
            prune(self._folder, range(self.progress.inherited + 1, self.saved_step + 1), self._keep)

    def _checkpoint(self, name: str, state: dict[str, Any]) -> Checkpoint:
        tensors = dict(self._model.state_dict())
        return replace(self._template, path=self._folder / name, tensors=tensors, training=state)

    def _resume_original(self, state: dict[str, Any]) -> None:
        step = int(state.get("iteration", 0))
        self.progress = Progress(step=step, proven=step, validated=step, inherited=step)
        if groups := state.get("optimizer", {}).get("param_groups"):
            self._schedule.infer_reductions(step, groups[0]["lr"])
        logger.warning("This checkpoint is the original's, so momentum starts again from zero.")


def save_as_newest(checkpoint: Checkpoint) -> None:
    write_checkpoint(checkpoint)
    _point_at(checkpoint.path)
    logger.info("Saved %s.", checkpoint.path)


def keep_originals(folder: Path) -> None:
    """Copy the two files of the original's run that going on with it will replace."""
    for path in (folder / "config.yml", folder / FINAL):
        copy = path.with_suffix(f".original{path.suffix}")
        if path.is_file() and not copy.exists():
            with atomic_path(copy) as partial:
                shutil.copyfile(path, partial)


def prune(folder: Path, steps: range, keep: int) -> None:
    """Of the numbered checkpoints within `steps`, keep the last `keep`; 0 keeps all."""
    within = [path for path in numbered_checkpoints(folder) if _step_of(path) in steps]
    for path in within[:-keep] if keep else []:
        path.unlink()


def roll_back(folder: Path, step: int) -> Path | None:
    """Set aside the numbered checkpoints after `step`, and return the one to go on from."""
    for path in numbered_checkpoints(folder):
        if _step_of(path) > step:
            path.replace(path.with_suffix(".diverged"))
    for candidate in filter(Path.is_file, run_checkpoints(folder)):
        _point_at(candidate)
        return candidate
    (folder / POINTER).unlink(missing_ok=True)
    return None


def _point_at(path: Path) -> None:
    write_text(path.with_name(POINTER), str(path.absolute()))


def _step_of(path: Path) -> int:
    return int(path.stem.removeprefix("model_"))
