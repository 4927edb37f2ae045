"""The optimizer and the learning-rate schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from sgg.config.load import Section


def peak_lr(solver: Section) -> float:
    """Return the learning rate after warm-up: BASE_LR × IMS_PER_BATCH.

    The published recipes state their learning rate per image.
    """
    return solver.BASE_LR * solver.IMS_PER_BATCH


def weight_copies(solver: Section) -> int:
    """Return how many tensors training holds for a weight: itself, its gradient and its moments."""
    return 4 if solver.OPTIMIZER == "AdamW" else 3


def build_optimizer(
    model: nn.Module, solver: Section, lr_factor: Callable[[str], float] = lambda name: 1.0
) -> torch.optim.Optimizer:
    """Return SGD or AdamW over the trainable parameters.

    Args:
        model: the model.
        solver: the `SOLVER` settings.
        lr_factor: gives the multiple of the learning rate that a named parameter is trained with.
    """
    # As in the original, "bias" anywhere in a name counts, which includes the frequency table.
    trained = [
        (tensor, (lr_factor(name), "bias" in name))
        for name, tensor in model.named_parameters()
        if tensor.requires_grad
    ]
    groups = [
        {
            "params": [tensor for tensor, kind in trained if kind == (share, is_bias)],
            "lr_factor": share * factor,
            "weight_decay": decay,
        }
        for share in sorted({1.0, *(share for _, (share, _) in trained)}, reverse=True)
        for is_bias, factor, decay in (
            (False, 1.0, solver.WEIGHT_DECAY),
            (True, solver.BIAS_LR_FACTOR, solver.WEIGHT_DECAY_BIAS),
        )
    ]
    if solver.OPTIMIZER == "AdamW":
        return torch.optim.AdamW(groups, peak_lr(solver), (solver.MOMENTUM, 0.999), fused=True)
    return torch.optim.SGD(groups, peak_lr(solver), solver.MOMENTUM, fused=True)


@dataclass
class Plateau:
    """What the plateau schedule has seen of the validation scores."""

    reductions: int = 0
    best: float = 0.0
    stale: int = 0
    cooling: int = 0


class Schedule:
    """Warm-up, followed by step, cosine or reduce-on-plateau decay.

    Args:
        solver: the `SOLVER` settings.
        lag: 1, or 0 to run a step ahead, as the original does when it trains a detector.
    """

    def __init__(self, solver: Section, *, lag: int) -> None:
        self._solver = solver
        self._lag = lag
        self.follows_validation = solver.SCHEDULE.TYPE == "WarmupReduceLROnPlateau"
        self.plateau = Plateau(cooling=max(0, solver.SCHEDULE.COOLDOWN - 1))

    def lr(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1."""
        solver, time = self._solver, step - self._lag
        if self.follows_validation:
            time, decay = max(1, step - 1), solver.SCHEDULE.FACTOR**self.plateau.reductions
        elif solver.SCHEDULE.TYPE == "WarmupCosineLR":
            decay = (1 + math.cos(math.pi * (step - 1) / solver.MAX_ITER)) / 2
        else:
            decay = solver.GAMMA ** sum(milestone <= time for milestone in solver.STEPS)
        return peak_lr(solver) * self._warmup_factor(time) * decay

    def observe(self, score: float) -> None:
        """Record a validation score, which may lower the plateau schedule's learning rate."""
        rules, plateau = self._solver.SCHEDULE, self.plateau
        if score > plateau.best + rules.THRESHOLD:
            plateau.best, plateau.stale = score, 0
        else:
            plateau.stale += 1
        if plateau.cooling > 0:
            plateau.cooling, plateau.stale = plateau.cooling - 1, 0
        if plateau.stale >= rules.PATIENCE:
            plateau.reductions += 1
            plateau.cooling, plateau.stale = rules.COOLDOWN, 0

    def infer_reductions(self, step: int, saved_lr: float) -> None:
        """Restore the count of reductions from a learning rate: the original saves no schedule."""
        factor = self._solver.SCHEDULE.FACTOR
        if self.follows_validation and 0 < factor < 1 and saved_lr > 0:
            self.plateau.reductions = max(0, round(math.log(saved_lr / self.lr(step), factor)))

    @property
    def is_exhausted(self) -> bool:
        limit = self._solver.SCHEDULE.MAX_DECAY_STEP
        return self.follows_validation and self.plateau.reductions >= limit

    def _warmup_factor(self, time: int) -> float:
        solver = self._solver
        if time >= solver.WARMUP_ITERS:
            return 1.0
        progress = time / solver.WARMUP_ITERS if solver.WARMUP_METHOD == "linear" else 0.0
        return solver.WARMUP_FACTOR * (1 - progress) + progress
