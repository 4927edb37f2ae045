"""Copying the next batches to a GPU while it works on this one."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from sgg.io.prefetch import work_ahead
from sgg.structures.batch import Batch

Tag = TypeVar("Tag")


def uploading(
    steps: Iterable[tuple[Tag, Sequence[Batch]]], device: torch.device
) -> Generator[tuple[Tag, list[Batch]], None, None]:
    """Yield each step's batches on `device`, with the tag that they came with."""
    if device.type != "cuda":
        yield from ((tag, [batch.to(device) for batch in batches]) for tag, batches in steps)
        return
    upload = partial(_upload, torch.cuda.Stream(device))
    with closing(work_ahead(lambda step: upload(step[1]), steps, threads=1)) as ahead:
        for (tag, _), uploaded in ahead:
            yield tag, [batch.map_tensors(_record_stream) for batch in uploaded.result()]


def _upload(stream: torch.cuda.Stream, batches: Sequence[Batch]) -> list[Batch]:
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        moved = [batch.pin_memory().to(stream.device) for batch in batches]
    stream.synchronize()
    return moved


def _record_stream(tensor: Tensor) -> Tensor:
    """Keep the tensor's memory from the next upload while the current stream still reads it."""
    tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
