"""Loading the embedder of a re-identification run, and embedding the boxes of a photo."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from sgg.checkpoints.file import Checkpoint, open_checkpoint
from sgg.checkpoints.load_model import merge_checkpoint_config
from sgg.checkpoints.state_dict import MatchedTensors
from sgg.config.build.reid import REID, build_embedder, crop_size
from sgg.config.load import Config
from sgg.config.roles import FIXED_BY_WEIGHTS, only
from sgg.data.transforms import cut_crop
from sgg.models.optimize import optimize_for_cpu
from sgg.models.reid.embedder import Embedder
from sgg.structures.batch import Size
from sgg.structures.boxes import Boxes
from sgg.structures.errors import CheckpointError

_PREFIX = "embedder."
_CROPS_PER_PASS = 64


@dataclass(frozen=True)
class BoxEmbedder:
    """A trained embedder, which takes a photo and its boxes."""

    network: Embedder
    size: Size  # the width and height of a crop
    path: Path  # the checkpoint file

    def __call__(self, photo: Image.Image, boxes: Boxes) -> NDArray[np.float32]:
        """Return (N, D) unit vectors for (N, 4) boxes in the pixels of an RGB photo."""
        embeddings = np.empty((len(boxes), self.network.width), np.float32)
        for start in range(0, len(boxes), _CROPS_PER_PASS):
            rows = slice(start, start + _CROPS_PER_PASS)
            crops = np.stack([np.asarray(cut_crop(photo, box, self.size)) for box in boxes[rows]])
            embeddings[rows] = self.network.embed(torch.from_numpy(crops)).numpy()
        return embeddings


def load_embedder(source: str | Path, device: torch.device | str) -> BoxEmbedder:
    """Return the embedder of a run folder or a checkpoint, in float32. It reads no shard.

    Raises:
        CheckpointError: if that cannot be read, or is not from a re-identification run.
    """
    checkpoint = open_checkpoint(source)
    if REID not in checkpoint.tasks:
        raise CheckpointError(
            f"{checkpoint.path}: holds no embedder. Give a run of "
            "`sgg train --config-file reid_r18.yaml`."
        )
    config = Config(checkpoint.settings or {})
    network = build_embedder(config)
    load_embedder_weights(network, checkpoint)
    optimize_for_cpu(network)
    return BoxEmbedder(network.to(device).eval(), crop_size(config), checkpoint.path)


def with_embedder_settings(config: Config, checkpoint: Checkpoint) -> Config:
    """Return `config` with the network and the normalisation that a run was trained with."""
    fixed = only(checkpoint.settings or {}, FIXED_BY_WEIGHTS)
    return merge_checkpoint_config(config, fixed, checkpoint.path)


def load_embedder_weights(network: Embedder, checkpoint: Checkpoint) -> None:
    """Load all of a run's embedder, and nothing of its classifier or its memory."""
    wanted = network.state_dict(prefix=_PREFIX)
    found = {name: t for name, t in checkpoint.tensors.items() if name.startswith(_PREFIX)}
    MatchedTensors(checkpoint, found, []).require(
        wanted, extra=sorted(found.keys() - wanted.keys()), hint="Give an unchanged checkpoint."
    )
    network.load_state_dict({name.removeprefix(_PREFIX): t for name, t in found.items()})
