"""ImageNet weights for a backbone: Detectron's, torchvision's, and timm's on the hub."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from sgg.io.download import download
from sgg.io.hub import hub_errors, hub_file
from sgg.io.torch_files import load_array_pickle
from sgg.models.layers.norms import with_epsilon
from sgg.models.pretrained import hub_config
from sgg.structures.errors import CheckpointError, ConfigError

HUB = "hf://"
CATALOG = "catalog://"

_IMAGENET = f"{CATALOG}ImageNetPretrained/"
VGG_WEIGHTS = f"{_IMAGENET}torchvision/VGG-16"

_DETECTRON = "https://dl.fbaipublicfiles.com/detectron/ImageNetPretrained/"
_CATALOG_FILES = {
    f"{_IMAGENET}MSRA/R-50": f"{_DETECTRON}MSRA/R-50.pkl",
    f"{_IMAGENET}MSRA/R-101": f"{_DETECTRON}MSRA/R-101.pkl",
    f"{_IMAGENET}FAIR/20171220/X-101-32x8d": f"{_DETECTRON}20171220/X-101-32x8d.pkl",
    VGG_WEIGHTS: "https://download.pytorch.org/models/vgg16-397923af.pth",
}

# What torchvision's and timm's ResNets expect, unlike Caffe2's.
TORCH_RESNET_SETTINGS = {
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "INPUT.TO_BGR255": False,
    "INPUT.PIXEL_MEAN": (0.485, 0.456, 0.406),
    "INPUT.PIXEL_STD": (0.229, 0.224, 0.225),
}


def is_imagenet_source(source: str) -> bool:
    """Return whether a MODEL.WEIGHT names a backbone's weights rather than a checkpoint."""
    return source.startswith((HUB, CATALOG)) or source.endswith(".pkl")


def catalog_file(name: str) -> Path:
    """Return the file of a `catalog://` name: the original's cached copy, or a download."""
    if name not in _CATALOG_FILES:
        raise ConfigError(
            f"MODEL.WEIGHT {name} is not in the catalog. Give a file, or one of "
            f"{', '.join(_CATALOG_FILES)}."
        )
    home = Path(os.environ.get("TORCH_HOME", "~/.torch")) / "models"
    cached = Path(os.environ.get("TORCH_MODEL_ZOO", home)).expanduser()
    cached /= Path(_CATALOG_FILES[name]).name
    return cached if cached.is_file() else download(_CATALOG_FILES[name])


def caffe2_tensors(path: Path) -> dict[str, Tensor]:
    """Return the body of a Caffe2 ResNet under torchvision's names."""
    content = load_array_pickle(path)
    blobs = content.get("blobs", content) if isinstance(content, dict) else {}
    tensors = {}
    for blob, values in blobs.items():
        if (name := _caffe2_name(str(blob))) is not None:
            tensors[name] = torch.from_numpy(np.array(values, np.float32))
        if name and blob.endswith("_bn_s"):  # the statistics are already folded in
            layer = name.removesuffix("weight")
            tensors[f"{layer}running_mean"] = torch.zeros(len(values))
            tensors[f"{layer}running_var"] = torch.ones(len(values))
    if not tensors:
        raise CheckpointError(f"{path}: holds no Caffe2 ResNet. Give a file such as R-50.pkl.")
    return tensors


def _caffe2_name(blob: str) -> str | None:
    match = re.fullmatch(r"(?:(?:res_)?conv1|res(\d)_(\d+)_branch(1|2[abc]))_(w|bn_s|bn_b)", blob)
    if match is None:
        return None
    stage, block, branch, kind = match.groups()
    if branch == "1":
        layer = "downsample.0" if kind == "w" else "downsample.1"
    else:
        layer = f"{'conv' if kind == 'w' else 'bn'}{'abc'.index(branch[1]) + 1 if branch else 1}"
    prefix = f"layer{int(stage) - 1}.{block}." if stage else ""
    return f"{prefix}{layer}.{'bias' if kind == 'bn_b' else 'weight'}"


def timm_tensors(repo: str) -> dict[str, Tensor]:
    """Return the weights of a timm model on the hub, for frozen batch norms."""
    with hub_errors(repo):
        return with_epsilon(load_file(hub_file(repo, "model.safetensors")))


def timm_settings(repo: str) -> dict[str, Any]:
    """Return the settings under which a timm ResNet or VGG computes what it was trained to."""
    card = hub_config(repo)
    architecture = card.get("architecture", "")
    trained = card.get("pretrained_cfg", {})
    colours = {f"INPUT.PIXEL_{k.upper()}": tuple(trained.get(k, ())) for k in ("mean", "std")}
    if architecture == "vgg16":
        return colours | {"INPUT.TO_BGR255": False, "MODEL.BACKBONE.CONV_BODY": "VGG-16"}
    match = re.fullmatch(r"res(?:net|next)(18|34|50|101|152)(?:_(\d+)x(\d+)d)?", architecture)
    if match is None:
        raise CheckpointError(
            f"{repo}: is {architecture or 'not a timm model'}, but the backbone takes timm's plain "
            f"ResNets, ResNeXts and VGG-16. Try {HUB}timm/resnet50.a1_in1k, or use this one "
            "frozen, with MODEL.DETECTOR.NAME Hub."
        )
    depth, groups, width = match.groups()
    return TORCH_RESNET_SETTINGS | {
        "MODEL.BACKBONE.CONV_BODY": f"R-{depth}-FPN",
        "MODEL.BACKBONE.NORM": "frozen",
        "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64 if int(depth) < 50 else 256,
        "MODEL.RESNETS.NUM_GROUPS": int(groups or 1),
        "MODEL.RESNETS.WIDTH_PER_GROUP": int(width or 64),
        **colours,
    }
