"""Models on a GPU: each head against the CPU, and the host's work for the published model."""

import copy
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import sgg
from sgg.checkpoints.file import ALL_TASKS, Checkpoint, read_checkpoint, write_checkpoint
from sgg.checkpoints.load_model import load_model
from sgg.config.build.model import build_model
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.formats.vocabulary_file import vg150
from sgg.models.layers.common import RunningMean
from sgg.models.relation.pair_pruning import TopKPruner
from sgg.runtime.devices import Precision, prefetch_to_device
from sgg.runtime.world import DistContext
from sgg.structures.graph import SceneGraph
from sgg.structures.protocol import Protocol
from sgg.tasks.scene_graph.eval_loop import EvalLoop
from sgg.testing.harness import backward, predict, random_batch
from tests.models.test_head_contract import MODELS, trial_of
from tests.reference.recorded import CONFIG, HERE
from tests.tiny import HEAD

pytestmark = pytest.mark.cuda

GPU = torch.device("cuda:0")


def by_pair(prediction):
    subjects, objects = prediction.pairs.unbind(1)
    order = (subjects * len(prediction.boxes) + objects).argsort()
    pairs, probabilities = prediction.pairs[order], prediction.probabilities[order]
    return replace(prediction, pairs=pairs, probabilities=probabilities, choices=None).tensors()


@pytest.mark.parametrize(
    ("protocol", "gpu"),
    [*((protocol, "kernels") for protocol in Protocol), (Protocol.SGDET, "fallback")],
    indirect=["gpu"],
)
@pytest.mark.parametrize("head", MODELS)
def test_a_head_predicts_as_on_the_cpu_and_trains_in_half_precision(head, protocol, gpu):
    trial = trial_of(head, protocol)
    model, batch = trial.model(), trial.batch([5, 0, 1])
    backward(model, batch)  # an effect needs the mean features
    expected = predict(model, batch)
    model, batch = model.to(gpu), batch.to(gpu)
    with Precision(gpu, torch.float32).autocast():
        found = predict(model, batch)
    assert_close([*map(by_pair, found)], [*map(by_pair, expected)], rtol=0, atol=1e-4)

    with Precision(gpu, torch.bfloat16 if protocol is Protocol.SGCLS else torch.float16).autocast():
        losses = backward(model, batch)
        assert all(each.is_finite() for each in predict(model, batch))
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    assert all(each.is_cuda and each.isfinite().all() for each in (*losses.values(), *gradients))


def test_prefetching_gives_every_batch_in_order():
    steps = [(step, [random_batch([2, 0], step), random_batch([3], step)]) for step in range(3)]
    arrived = list(prefetch_to_device(copy.deepcopy(steps), GPU))
    assert [step for step, _ in arrived] == [0, 1, 2]
    for (_, sent), (_, received) in zip(steps, arrived, strict=True):
        for before, after in zip(sent, received, strict=True):
            assert after.pixels.is_cuda and after.annotations[0].boxes.is_cuda
            assert after.pixels.cpu().equal(before.pixels)


# The published depth, photo size and counts of boxes, with narrow layers.
NARROW_TDE = {
    "DATALOADER.NUM_WORKERS": 0,
    "INPUT.PIXEL_STD": (500, 500, 500),  # or an untrained backbone overflows
    "MODEL.RESNETS.NUM_GROUPS": 2,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 4,
    "MODEL.RPN.RPN_MID_CHANNEL": 4,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 16,
    f"{HEAD}.CONTEXT_POOLING_DIM": 16,
    f"{HEAD}.CONTEXT_HIDDEN_DIM": 8,
    f"{HEAD}.EMBED_DIM": 4,
    f"{HEAD}.USE_GT_BOX": False,
    f"{HEAD}.USE_GT_OBJECT_LABEL": False,
    f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE",
}


@pytest.fixture(scope="module")
def narrow_tde(tmp_path_factory):
    """A checkpoint, with a photo of the published size beside it."""
    path = tmp_path_factory.mktemp("narrow") / "model.pth"
    words = [str(word) for pair in NARROW_TDE.items() for word in pair]
    config = make_config(read_config_file(CONFIG), read_overrides(words))
    torch.manual_seed(0)
    model = build_model(config, vg150())
    model.detector.box_head.classify.bias[1:4] += 2  # so that it finds objects
    for mean in (each for each in model.modules() if isinstance(each, RunningMean)):
        mean.total.normal_()  # an effect needs the mean features of a training run
        mean.updates.fill_(10_000)
    write_checkpoint(Checkpoint(path, model.state_dict(), config.settings, vg150(), ALL_TASKS))
    Image.open(HERE / "data/VG_100K/1600.jpg").resize((1000, 600)).save(path.with_name("1.jpg"))
    return path


def as_in_sgg_test(checkpoint, settings):
    config = make_config(read_checkpoint(checkpoint).settings, overrides=settings)
    loop = EvalLoop(*load_model(checkpoint, config), DistContext())

    def run(photo):
        graphs = [SceneGraph.empty("1", photo)]
        ((_, found),) = loop.predict(graphs, as_original=False, wanted=TopKPruner(100))
        assert (len(found.boxes), len(found.pairs)) == (80, 80 * 79)

    return run


def as_in_sgg_predict(checkpoint, settings):
    model = sgg.load(checkpoint, settings=settings)

    def run(photo):
        found = model.predict(photo, min_score=0, min_object_score=0, max_objects=20)
        assert len(found.boxes) == 20 and len(found.pairs)

    return run


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("start", [as_in_sgg_test, as_in_sgg_predict])
def test_a_photo_of_the_published_model_takes_few_ops_and_waits(
    gpu, start, dtype, narrow_tde, counting
):
    run = start(narrow_tde, {"MODEL.DEVICE": str(gpu), "DTYPE": dtype})
    for _ in range(2):  # the first photo folds the norms into the weights
        with counting() as counts:
            run(narrow_tde.with_name("1.jpg"))
    assert counts.uploaded[torch.uint8] == 608 * 1024 * 3 > counts.uploaded[torch.float32]
    assert counts.ops.total() <= 1500, counts.ops
    assert counts.waits.total() <= 15, counts.waits
