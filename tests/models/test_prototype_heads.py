"""PE-Net and REACT against their papers' formulas, written out one pair at a time."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import sgg.models.heads  # noqa: F401
from sgg.checkpoints.finetune import init_word_vectors
from sgg.checkpoints.remap import rows_by_name
from sgg.config.build.heads import build_head, protocol_of
from sgg.config.build.model import build_model
from sgg.config.load import make_config, read_config_file
from sgg.data.synthetic import VOCABULARY
from sgg.engine.solver import peak_lr
from sgg.formats.vocabulary_file import vg150
from sgg.models.layers.prototypes import prototype_losses
from sgg.models.outputs import Objects
from sgg.models.relation.head import HEADS, HeadSetup, Pairs
from sgg.structures.protocol import Protocol
from tests import tiny
from tests.tiny import HEAD

ROWS = torch.tensor([[0, 1], [1, 0], [2, 0], [1, 3]])


def scored(name, **options):
    torch.manual_seed(0)
    setup = HeadSetup(VOCABULARY, Protocol.PREDCLS, feature_dim=16, late_nms_threshold=0.5)
    head = HEADS[name](setup, HEADS[name].Options(embed_dim=6, **options)).eval()
    objects, appearance = Objects.given(tiny.random_batch([4])), torch.randn(4, 16)
    union = torch.randn(len(ROWS), 16)
    logits = head(objects, head.encode(objects, appearance), Pairs(ROWS, union)).logits
    return head, objects, appearance, union, logits


def mlp(layers, row):
    return layers.second(layers.first(row).relu())


def by_hand(network, labels, appearance, pair, fuse, seen):
    def gate(block, meaning, view):
        if view is None:
            return 0
        view = mlp(network.translate, view)
        return block.gate(torch.cat([meaning, view])).sigmoid() * view

    def residual(block, row):
        return block.norm(row + block.residual(row).relu())

    def role(row, lift, block, half):
        word = mlp(lift, network.object_words.weight[labels[row]])
        view = None if appearance is None else network.views(appearance[row]).chunk(2)[half]
        return residual(block, word + gate(block, word, view))

    fused = fuse(
        role(pair[0], network.lift_subject, network.refine_subject, 1),
        role(pair[1], network.lift_object, network.refine_object, 0),
    )
    embedded = residual(network.refine_pair, fused - gate(network.refine_pair, fused, seen))
    words = mlp(network.lift_predicate, network.predicate_words.weight)
    point, prototypes = (mlp(network.project[2], each.relu()) for each in (embedded, words))
    return F.cosine_similarity(point[None], prototypes) / 0.07


def test_penet_follows_its_formulas():
    head, objects, appearance, union, logits = scored("PENetPredictor")
    for pair, features, found in zip(ROWS, union, logits, strict=True):
        seen = mlp(head.narrow_union, features)
        expected = by_hand(
            head.network,
            objects.labels,
            appearance,
            pair,
            lambda s, o: (s + o).relu() - (s - o) ** 2,
            seen,
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("use_layout", [True, False])
@pytest.mark.parametrize("use_vision", [True, False])
def test_react_follows_its_formulas_and_trains_all_that_it_builds(use_vision, use_layout):
    variant = {"use_vision": use_vision, "use_layout": use_layout}
    head, objects, appearance, _, logits = scored("REACTPredictor", **variant)
    for pair, found in zip(ROWS, logits, strict=True):
        expected = by_hand(
            head.network,
            objects.labels,
            appearance if use_vision else None,
            pair,
            lambda s, o: head.fuse(torch.cat([s, o])).relu(),
            head.layout(head.masks(objects, pair[None]))[0] if use_layout else None,
        )
        torch.testing.assert_close(found, expected)

    options = {f"{HEAD}.OPTIONS.{key}": value for key, value in variant.items()}
    config = tiny.config("sgcls", {f"{HEAD}.PREDICTOR": "REACTPredictor"}, options)
    model = build_model(config, VOCABULARY).train()
    sum(model(tiny.random_batch([3])).values()).backward()
    assert [n for n, t in model.named_parameters() if t.requires_grad and t.grad is None] == []


@pytest.mark.parametrize("count", [2, 14])
def test_the_prototype_losses_and_their_gradients(count):
    torch.manual_seed(0)
    pairs, prototypes = (torch.rand(n, 5).double().requires_grad_() for n in (9, count))
    targets, fixed = torch.arange(9) % count, prototypes.detach()

    def nearest(point, among, but, most):
        return sorted((point - c).square().sum() for k, c in enumerate(among) if k != but)[:most]

    rows = [F.cosine_similarity(c[None], fixed).norm() for c in prototypes]
    gaps = [(7 - nearest(c, fixed, k, 1)[0]).relu() for k, c in enumerate(prototypes)]
    margins = [
        1 + (r - prototypes[k]).square().sum() - torch.stack(nearest(r, prototypes, k, 10)).mean()
        for r, k in zip(pairs, targets, strict=True)
    ]
    expected = {
        "loss_similarity": sum(rows) / count**2,
        "loss_spacing": sum(gaps) / count,
        "loss_margin": sum(each.relu() for each in margins) / 9,
    }
    found = prototype_losses(pairs, prototypes, targets)
    torch.testing.assert_close(found, expected)
    assert min(found.values()) > 0
    gradients = [
        torch.autograd.grad(sum(x.values()), (pairs, prototypes)) for x in (found, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_a_predicate_of_several_words_starts_as_their_mean(tmp_path):
    (tmp_path / "glove.6B.2d.txt").write_text("in 3 0\nfront 0 6\nof 3 3\nnext 1 2\ncircle 5 5\n")
    settings = {f"{HEAD}.PREDICTOR": "REACTPredictor", f"{HEAD}.OPTIONS.embed_dim": 2}
    config = tiny.config("predcls", settings, {"GLOVE_DIR": tmp_path})
    model = build_model(config, VOCABULARY)
    init_word_vectors(model, config, given=())
    network, ids = model.head.network, VOCABULARY.predicate_ids
    found = network.predicate_words.weight[[ids["in front of"], ids["next to"]]]
    assert found.tolist() == [[2, 3], [1, 2]]
    assert network.object_words.weight[VOCABULARY.object_ids["circle"]].tolist() == [5, 5]


def test_a_prototype_follows_its_predicates_name_in_fine_tuning():
    config = tiny.config("sgcls", {f"{HEAD}.PREDICTOR": "PENetPredictor"})
    renamed = replace(VOCABULARY, predicates=("new", "on"))
    old, new = (build_model(config, each) for each in (VOCABULARY, renamed))
    name = "head.network.predicate_words.weight"
    stored, fresh = old.state_dict()[name], new.state_dict()[name]
    expected = torch.stack([stored[0], fresh[1], stored[VOCABULARY.predicate_ids["on"]]])
    assert torch.equal(rows_by_name(new, old.state_dict(), VOCABULARY, renamed)[name], expected)


@pytest.mark.parametrize(
    ("name", "rate", "shapes"),
    [
        (
            "penet",
            8e-3,
            {
                "labeller.narrow": (512, 4524),
                "network.views": (4096, 4096),
                "network.lift_predicate.first": (1024, 300),
                "network.project.2.second": (4096, 2048),
            },
        ),
        (
            "react",
            0.2,
            {
                "masks.conv1": (96, 2, 7, 7),
                "layout.fc6": (512, 9408),
                "network.lift_predicate.first": (256, 200),
                "network.project.2.second": (1024, 512),
            },
        ),
    ],
)
def test_the_shipped_configs_have_the_papers_sizes(name, rate, shapes):
    config = make_config(read_config_file(f"{name}_X_101_32_8_FPN.yaml"))
    with torch.device("meta"):
        head = build_head(config, vg150(), protocol_of(config))
    assert {layer: head.get_submodule(layer).weight.shape for layer in shapes} == shapes
    assert math.isclose(peak_lr(config.SOLVER), rate)
