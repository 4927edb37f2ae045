"""Times the native kernels against torchvision's ops in one run: python benchmarks/native_ops.py"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from tabulate import tabulate
from torch import Tensor

from sgg import native
from sgg.ops.dispatch import use_native
from sgg.ops.nms import batched_nms, late_nms
from sgg.ops.reference import late_nms as plain_late_nms
from sgg.ops.roi_align import roi_align

HEIGHT, WIDTH = 608, 1024
STRIDES = (4, 8, 16, 32)
CHANNELS = 256


@dataclass(frozen=True)
class Contest:
    name: str
    ours: Callable[[], object]
    baseline: Callable[[], object]
    cpu_target: int | None = None  # times faster


def random_boxes(count: int) -> Tensor:
    """Sides of 16 to 600 pixels, even on a log scale, so that every level gets boxes."""
    limits = torch.tensor([WIDTH - 1.0, HEIGHT - 1.0])
    sides = 16 * (600 / 16) ** torch.rand(count, 1) * (0.7 + 0.6 * torch.rand(count, 2))
    sides = sides.minimum(limits)
    corners = torch.rand(count, 2) * (limits - sides)
    return torch.cat([corners, corners + sides], dim=1)


def roi_align_contests(device: torch.device) -> list[Contest]:
    boxes = random_boxes(1000).to(device)
    sizes = (boxes[:, 2:] - boxes[:, :2] + 1).prod(dim=1).sqrt()
    levels = (4 + torch.log2(sizes / 224)).floor().clamp(2, 5).long() - 2
    images = torch.zeros_like(levels)
    scales = [1 / stride for stride in STRIDES]
    # Each side gets the layout it prefers, and torchvision its boxes already split by level.
    planar = [torch.randn(1, CHANNELS, HEIGHT // s, WIDTH // s, device=device) for s in STRIDES]
    packed = [features.contiguous(memory_format=torch.channels_last) for features in planar]
    by_level = [boxes[levels == level] for level in range(len(STRIDES))]
    for features in [*planar, *packed]:
        features.requires_grad_()

    def ours() -> list[Tensor]:
        pooled = roi_align(
            packed, boxes, images, levels, scales=scales, resolution=7, sampling_ratio=2
        )
        return [pooled]

    def baseline() -> list[Tensor]:
        return [
            torchvision.ops.roi_align(features, [chosen], 7, scale, 2)
            for features, chosen, scale in zip(planar, by_level, scales, strict=True)
        ]

    def backward(outputs: list[Tensor], maps: list[Tensor]) -> Callable[[], object]:
        gradients = [torch.randn_like(output) for output in outputs]
        return lambda: torch.autograd.grad(outputs, maps, gradients, retain_graph=True)

    in_level_order = ours()[0][levels.argsort(stable=True)]
    torch.testing.assert_close(in_level_order, torch.cat(baseline()), rtol=0, atol=1e-3)
    return [
        Contest("ROIAlign, 1,000 boxes", ours, baseline, cpu_target=10),
        Contest("ROIAlign backward", backward(ours(), packed), backward(baseline(), planar)),
    ]


def nms_contest(name: str, group_count: int, target: int | None, device: torch.device) -> Contest:
    boxes, scores = random_boxes(6000).to(device), torch.rand(6000, device=device)
    groups = torch.randint(group_count, (6000,), device=device)
    exclusive = torch.cat([boxes[:, :2], boxes[:, 2:] + 1], dim=1)

    def baseline() -> Tensor:
        if group_count == 1:
            return torchvision.ops.nms(exclusive, scores, 0.7)
        return torchvision.ops.batched_nms(exclusive, scores, groups, 0.7)

    return Contest(name, lambda: batched_nms(boxes, scores, groups, 0.7), baseline, target)


def late_nms_contest(device: torch.device) -> Contest:
    probabilities = torch.randn(80, 151, device=device).softmax(dim=1)
    boxes = random_boxes(80 * 151).view(80, 151, 4).to(device)
    return Contest(
        "Late NMS, 80 boxes, against its plain version",
        lambda: late_nms(probabilities, boxes, 0.5),
        lambda: plain_late_nms(probabilities, boxes, 0.5),
    )


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1000 * (time.perf_counter() - start)


def measure(contest: Contest, device: torch.device, repeats: int) -> list[object]:
    """The two sides take turns, so that other load on the machine falls on both."""
    sides = contest.ours, contest.baseline
    rounds = [[milliseconds(side, device) for side in sides] for _ in range(1 + repeats)]
    ours, baseline = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
    target = contest.cpu_target if device.type == "cpu" else None
    return [contest.name, ours, baseline, baseline / ours, target]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    device = torch.empty(0, device=options.device).device
    print(native.status())
    if not use_native(device):
        raise SystemExit(f"The native kernels do not run on {device}, so there is nothing to time")
    print(f"{device}, threads: {options.threads}, torchvision {torchvision.__version__}\n")
    contests = [
        *roi_align_contests(device),
        nms_contest("NMS, 6,000 boxes", 1, 4, device),
        nms_contest("NMS, 6,000 boxes in 150 groups", 150, None, device),
        late_nms_contest(device),
    ]
    rows = [measure(contest, device, options.repeats) for contest in contests]
    headers = ["Work", "sgg, ms", "torchvision, ms", "Times faster", "Target"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
