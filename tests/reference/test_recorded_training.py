"""One training step gives the original's losses and gradients."""

import pytest
import torch

from sgg.checkpoints.file import read_checkpoint
from sgg.checkpoints.state_dict import load_weights
from sgg.compat.tensor_names import NEVER_READ, canonical_name, original_name
from sgg.config.build.datasets import Datasets
from sgg.config.build.model import build_model
from sgg.config.build.transforms import build_preprocessing
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.data.samples import SampleMaker, collate
from sgg.data.transforms import Augmentation
from sgg.formats.vocabulary_file import vg150
from tests.reference.recorded import CONFIG, TRAINING, words


@pytest.mark.parametrize("name", TRAINING)
def test_step(name, recorded_data, recorded_weights):
    recorded = TRAINING[name]
    config = make_config(read_config_file(CONFIG), read_overrides(words(recorded)[2:]))
    model = build_model(config, vg150())
    load_weights(model, config, read_checkpoint(recorded_weights(recorded)))
    graphs = {graph.id: graph for graph in Datasets(config).train[0].table}
    maker = SampleMaker(vg150(), build_preprocessing(config, training=True), as_original=True)
    samples = [maker.for_training(graphs[str(i)], Augmentation(), 0) for i in recorded["image_ids"]]
    batch = collate(samples, maker.preprocessing)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}

    losses = model.train()(batch)
    sum(losses.values()).backward()

    assert list(batch.pixels.shape) == recorded["batch_shape"]
    # With given labels the original logs an object loss of exactly 0, and we log none.
    expected = {name: value for name, value in recorded["losses"].items() if value}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-4)

    trained = {original_name(n): t for n, t in model.named_parameters() if t.requires_grad}
    norms = {name: tensor.grad.norm().item() for name, tensor in trained.items()}
    expected = {canonical_name(name): norm for name, norm in recorded["grad_norms"].items()}
    assert {name: norms[name] for name in expected} == pytest.approx(expected, rel=5e-3)
    total = torch.tensor([*norms.values()]).norm().item()
    assert total == pytest.approx(recorded["total_grad_norm"], rel=5e-3)
    assert not trained.keys() & set(recorded["trainable_without_grad"])

    moved = {
        original_name(name): (buffer - before[name]).norm().item()
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and not torch.equal(buffer, before[name])
    }
    expected = recorded["buffer_change_norms"]
    assert expected.keys() - moved.keys() <= NEVER_READ
    assert moved == pytest.approx({name: expected[name] for name in moved}, rel=5e-3)
