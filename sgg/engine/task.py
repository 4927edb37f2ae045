"""The interface between the training loop and what it trains. It is not public yet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping
from functools import cached_property
from typing import Any, Generic, NamedTuple

import torch
from torch import nn

from sgg.checkpoints.file import Checkpoint
from sgg.config.load import Config, Section
from sgg.engine.logger import Heartbeat
from sgg.engine.solver import build_optimizer
from sgg.runtime.devices import BatchT, Precision, resolve_device
from sgg.runtime.distributed import sharded_state
from sgg.runtime.world import DistContext
from sgg.structures.errors import CheckpointError
from sgg.structures.registry import Registry


class StepInput(NamedTuple, Generic[BatchT]):
    """The input of one training step."""

    image_ids: list[str]  # named in the warning if the step is skipped
    micro_batches: list[BatchT]  # this process's share: a micro-batch for each accumulation step


class Report(NamedTuple):
    """The result of a test. Only the first process has a `text`, for the command to print."""

    metrics: Mapping[str, Any]
    text: str


class Task(ABC, Generic[BatchT]):
    """A model with its training batches, its validation and its test.

    A batch is any dataclass derived from `TensorFields`, and `model(batch)` returns named losses.
    Layers that are split among the processes derive from `ShardedModule`.

    Args:
        config: the settings. The constructor refuses bad ones, before any folder is written.
        test: whether `test` follows training.
    """

    best_metric: str  # a score from 0 up, which picks the best checkpoint and drives the schedule
    loss_spans_batch = False  # as a triplet or contrastive loss does, which rules out accumulation
    needs_checkpoint = True  # otherwise `sgg test` calls `test` with no model
    schedule_lag = 1  # see `Schedule`
    memory_hint = "Lower SOLVER.IMS_PER_BATCH. On a GPU, set DTYPE float16."
    world = DistContext()  # set before the model is built

    # These are read after the model is built.
    val_images = 0  # with 0, there is no validation
    validates_on_test_set = False  # if so, validation is shown and decides nothing
    cache_filling_steps = 0  # the first steps, whose time says nothing about later ones

    def __init__(self, config: Config, *, test: bool = True) -> None:
        self.config, self.runs_test = config, test

    @cached_property
    def precision(self) -> Precision:
        return Precision.resolve(self.config.DTYPE, resolve_device(self.config.MODEL.DEVICE))

    @property
    def solver(self) -> Section:
        """The `SOLVER` settings, with all lengths in steps."""
        return self.config.SOLVER

    @property
    def grad_clip(self) -> float:
        """The largest gradient norm; 0 is no limit."""
        return self.config.SOLVER.GRAD_NORM_CLIP

    @abstractmethod
    def data_digests(self) -> dict[str, str]:
        """Return a digest of each training set by name. A run resumes only with the same ones."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return a new run's model on the device. Torch is seeded alike in every process."""

    def harmless_changes(self, checkpoint: Checkpoint, changed: Collection[str]) -> set[str]:
        """Return the `changed` config keys that do not stop a resume, beyond `resumable_keys`."""
        return set()

    def restore_model(self, checkpoint: Checkpoint) -> nn.Module:
        """Return a resumed run's model on the device. `Checkpointer` then loads its shards."""
        model = self.build_model()
        model.load_state_dict(sharded_state(model) | checkpoint.tensors)
        return model

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Return the optimizer. A parameter group's `lr_factor` multiplies its learning rate."""
        return build_optimizer(model, self.config.SOLVER)

    def metadata(self) -> dict[str, Any]:
        """Return the fields of `Checkpoint` that are the task's own, such as a vocabulary."""
        return {"tasks": (self.config.TASK,)}

    def describe(self) -> None:
        """Log what is about to be trained, and write the task's own records to the run folder."""

    @abstractmethod
    def batches(self, done: int) -> Generator[StepInput[BatchT], None, None]:
        """Yield the inputs of the steps after `done`.

        For an exact resume, each must depend only on the seed, the step and the rank.
        """

    @abstractmethod
    def validate(
        self, step: int, should_stop: Callable[[], bool], heartbeat: Heartbeat
    ) -> dict[str, float] | None:
        """Return the same metrics in every process, or None in all if one saw `should_stop()`.

        Raises:
            CheckpointError: if the model's output is not finite, which counts as divergence.
        """

    def test(self) -> list[Report]:
        """Test the model, write the results to the run folder, and return them."""
        return []

    def test_checkpoint(self, checkpoint: Checkpoint) -> list[Report]:
        """Load one of this task's checkpoints and test it, for `sgg test`."""
        raise CheckpointError(
            f"{checkpoint.path}: was trained for the task {self.config.TASK}. When TASK is "
            f"{self.config.TASK}, only `sgg train` tests. Run that command again."
        )


TASKS: Registry[type[Task[Any]]] = Registry("task")
