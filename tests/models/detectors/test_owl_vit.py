"""Our OWL-ViT against that of `transformers`, and how it is loaded."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from sgg.io.hashing import file_digest
from sgg.io.hub import OPEN_VOCAB_DETECTOR, cached_snapshot
from sgg.models import pretrained
from sgg.models.detectors.owl_vit import OwlViT, Tokens
from sgg.structures.errors import CheckpointError, ConfigError

PHOTO = torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def folder(open_vocab_options, tmp_path):
    return Path(shutil.copytree(open_vocab_options["model"], tmp_path / "owl"))


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
@torch.no_grad()
def test_boxes_and_logits_are_those_of_transformers(folder, activation):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    for tower in (config.text_config, config.vision_config):
        tower.hidden_act, tower.num_hidden_layers = activation, 2
    torch.manual_seed(0)
    theirs = transformers.OwlViTForObjectDetection(config).eval()
    for weights in theirs.parameters():  # norms and biases start out all alike
        weights.add_(0.2 * torch.randn_like(weights))
    theirs.save_pretrained(folder)
    processor, names = transformers.AutoProcessor.from_pretrained(folder), ["Top hat", "ox"]
    mean, std = (
        torch.tensor(getattr(processor.image_processor, name))[:, None, None]
        for name in ("image_mean", "image_std")
    )
    words = processor.tokenizer(names, padding=True, return_tensors="pt")
    wanted = theirs(**words, pixel_values=((PHOTO - mean) / std)[None])

    ours = OwlViT(str(folder), 16)
    tokens, queries = Tokens.of_map(ours.feature_map(PHOTO)), ours.embed_names(["Top_hat", "ox"])
    centres, sides = wanted.pred_boxes[0].chunk(2, 1)
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1).clamp(0, 1)
    torch.testing.assert_close(tokens.boxes, boxes)
    torch.testing.assert_close(queries, F.normalize(wanted.text_embeds[0], dim=1))
    torch.testing.assert_close(tokens.logits(queries), wanted.logits[0], atol=1e-4, rtol=1e-4)


def test_names_get_the_tokens_that_transformers_gives_them():
    import transformers

    names = ["man", "T-Shirt", "  fire \t hydrant", "cafe\u0301", "dog's toy", "747 jet", "wow!"]
    names += ["we'll", "a/b (c)...", "寿司", "🐕", "İ", "x<|endoftext|>", ""]
    theirs = transformers.AutoTokenizer.from_pretrained(cached_snapshot(OPEN_VOCAB_DETECTOR))
    assert OwlViT(OPEN_VOCAB_DETECTOR, 512)._token_ids(names) == theirs(names)["input_ids"]


def test_a_pickle_of_half_precision_loads_too(folder):
    wanted = OwlViT(str(folder), 16).feature_map(PHOTO)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save({name: each.half() for name, each in weights.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    found = OwlViT(str(folder), 16).feature_map(PHOTO)
    torch.testing.assert_close(found, wanted, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda c: c.update(model_type="detr"), ConfigError, "is a detr. Name an OWL-ViT"),
        (lambda c: c["text_config"].update(hidden_size=8), ConfigError, "width to 8"),
        (lambda c: c["vision_config"].update(num_hidden_layers=2), CheckpointError, "layers.1.fc1"),
        (lambda c: c["vision_config"].update(patch_size=4), CheckpointError, "size mismatch"),
        (lambda c: c["vision_config"].update(hidden_act="tanh"), CheckpointError, "hidden_act"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(folder, edit, error, message):
    edit_config(folder, edit)
    with pytest.raises(error, match=message):
        OwlViT(str(folder), 16).feature_map(PHOTO)


def test_large_weights_are_hashed_once_until_they_change(folder, tmp_path, monkeypatch):
    weights, hashed = folder / "model.safetensors", []
    monkeypatch.setenv("SGG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pretrained, "_QUICKLY_HASHED_BYTES", 0)
    monkeypatch.setattr(pretrained, "file_digest", lambda p: hashed.append(p) or file_digest(p))

    def is_right():
        return bytes(pretrained.weights_hash(str(folder)).tolist()).hex() == file_digest(weights)

    assert is_right() and is_right() and len(hashed) == 1
    (note,) = (tmp_path / "cache").glob("*/*")
    note.write_text(note.read_text()[:9])
    assert is_right() and len(hashed) == 2
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert is_right() and len(hashed) == 3
