"""A model small enough to train in a second, and made-up batches for it."""

from collections.abc import Sequence

import torch
from PIL import Image

from sgg.config.schema import HEAD, Settings
from sgg.ops.permutation import seeded
from sgg.structures.batch import Annotation, Batch, Size

# Laid over scenes_small.yaml.
TINY: Settings = {
    "MODEL.DEVICE": "cpu",
    "INPUT.MIN_SIZE_TRAIN": 80,
    "INPUT.MIN_SIZE_TEST": 80,
    "MODEL.GROUP_NORM.NUM_GROUPS": 2,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 8,
    "MODEL.RPN.RPN_MID_CHANNEL": 8,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.05,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": (0.25, 0.125),
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 16,
    f"{HEAD}.CONTEXT_POOLING_DIM": 24,
    f"{HEAD}.CONTEXT_HIDDEN_DIM": 8,
    f"{HEAD}.EMBED_DIM": 4,
    f"{HEAD}.TRANSFORMER.OBJ_LAYER": 2,
    f"{HEAD}.TRANSFORMER.REL_LAYER": 1,
    f"{HEAD}.TRANSFORMER.NUM_HEAD": 2,
    f"{HEAD}.TRANSFORMER.KEY_DIM": 4,
    f"{HEAD}.TRANSFORMER.VAL_DIM": 6,
    f"{HEAD}.TRANSFORMER.INNER_DIM": 16,
}
PROTOCOLS: dict[str, Settings] = {
    "predcls": {f"{HEAD}.USE_GT_BOX": True, f"{HEAD}.USE_GT_OBJECT_LABEL": True},
    "sgcls": {f"{HEAD}.USE_GT_BOX": True, f"{HEAD}.USE_GT_OBJECT_LABEL": False},
    "sgdet": {f"{HEAD}.USE_GT_BOX": False, f"{HEAD}.USE_GT_OBJECT_LABEL": False},
}


def random_batch(
    counts: Sequence[int], seed: int = 0, size: Size = (96, 64), *, attributes: int = 0
) -> Batch:
    """Return random photos with `counts` boxes each, whose neighbours in the list are related.

    Labels run from 1 to 5 and predicates from 1 to 3. Each box has one of the `attributes`.
    """
    generator, annotations = seeded(seed), []
    for count in counts:
        corners = torch.rand(count, 2, generator=generator) * (torch.tensor(size) - 30)
        ends = corners + 8 + 20 * torch.rand(count, 2, generator=generator)
        rows = torch.arange(count)
        relations = torch.stack([rows[:-1], rows[1:], 1 + rows[:-1] % 3], 1)
        described = torch.eye(1 + attributes)[1 + rows % attributes] if attributes else None
        annotations.append(
            Annotation(torch.cat([corners, ends], 1), 1 + rows % 5, relations, described)
        )
    pixels = torch.randn(len(counts), 3, size[1], size[0], generator=generator)
    colours = (pixels.sigmoid() * 255).byte().permute(0, 2, 3, 1).numpy()
    photos, seeds = tuple(map(Image.fromarray, colours)), tuple(range(len(counts)))
    return Batch(pixels, (size,) * len(counts), tuple(annotations), seeds, photos=photos)
