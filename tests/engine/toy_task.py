"""A task without scene graphs: embed points, and classify them by a sharded layer."""

from dataclasses import dataclass
from itertools import count

import torch
from torch import nn

from sgg.engine.task import TASKS, Report, StepInput, Task
from sgg.runtime.distributed import ShardedModule, sum_over_processes
from sgg.structures.batch import TensorFields

CLASSES, WIDTH = 7, 4
CENTRES = 2 * torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Points(TensorFields):
    points: torch.Tensor
    labels: torch.Tensor


class ShardedClassifier(ShardedModule):
    def __init__(self, world):
        super().__init__()
        self.register_buffer("classes", torch.arange(CLASSES)[world.rank :: world.size].clone())
        self.weight = nn.Parameter(torch.randn(CLASSES, WIDTH)[self.classes])

    def forward(self, rows):
        logits = rows.new_zeros(len(rows), CLASSES)
        return sum_over_processes(logits.index_copy(1, self.classes, rows @ self.weight.T))

    def reshard(self, shards):
        shards = list(shards)
        rows = torch.cat([shard["classes"] for shard in shards]).argsort()[self.classes]
        return {
            key: torch.cat([shard[key] for shard in shards])[rows] if value.ndim else value
            for key, value in shards[0].items()
        }


class ToyModel(nn.Module):
    def __init__(self, world):
        super().__init__()
        self.world, self.classifier = world, ShardedClassifier(world)
        self.embed = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH))

    def logits(self, points):
        """Each process embeds its share of the points, and classifies them all."""
        own = torch.arange(len(points))[self.world.rank :: self.world.size]
        rows = torch.zeros_like(points).index_copy(0, own, self.embed(points[own]))
        return self.classifier(sum_over_processes(rows))

    def forward(self, batch):
        return {"loss_id": nn.functional.cross_entropy(self.logits(batch.points), batch.labels)}


@TASKS.register("toy")
class ToyTask(Task):
    best_metric, val_images, loss_spans_batch = "accuracy", CLASSES, True

    def data_digests(self):
        return {"centres": str(CENTRES.sum().item())}

    def build_model(self):
        self.model = ToyModel(self.world)
        return self.model

    def batches(self, done):
        for step in count(done + 1):
            random, size = torch.Generator().manual_seed(step), self.config.SOLVER.IMS_PER_BATCH
            labels = torch.randint(CLASSES, (size,), generator=random)
            points = CENTRES[labels] + 0.1 * torch.randn(size, WIDTH, generator=random)
            yield StepInput([f"{step}"], [Points(points, labels)])

    @torch.no_grad()
    def validate(self, *_):
        hits = self.model.eval().logits(CENTRES).argmax(1) == torch.arange(CLASSES)
        return {"accuracy": hits.float().mean().item()}

    def test(self):
        metrics = self.validate()
        return [Report(metrics, f"accuracy {metrics['accuracy']:.2f}" * self.world.is_main)]
