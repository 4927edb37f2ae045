"""VCTree's trees and cells against one-node-at-a-time versions, and its scorer's learning."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sgg.models.contexts.recurrent import ContextOptions
from sgg.models.contexts.vctree import Forest, TreeCell, TreeDecoder, TreeEncoder, binary_edges
from sgg.models.outputs import Objects
from sgg.structures.protocol import Protocol
from sgg.structures.vocabulary import Vocabulary
from sgg.testing.harness import HeadHarness, backward, random_batch


def plain_edges(scores):
    inside, children = [int(scores.mean(1).argmax())], {}
    while len(inside) < len(scores):
        offers = [(a, b) for a in inside for b in range(len(scores)) if b not in inside]
        parent, child = max(offers, key=lambda pair: scores[pair])  # the first among equals
        siblings = children.setdefault(parent, [])
        yield (siblings[-1], 1, child) if siblings else (parent, 0, child)
        siblings.append(child)
        inside.append(child)


@pytest.mark.parametrize("values", [2, 4, 1000])
def test_trees_break_ties_by_parent_and_then_by_child(values):
    random = np.random.default_rng(values)
    for count in range(1, 12):
        scores = random.integers(values, size=(count, count)).astype(np.float32)
        assert list(binary_edges(scores)) == list(plain_edges(scores))


def test_equal_scores_give_a_chain():
    assert list(binary_edges(np.zeros((4, 4)))) == [(0, 0, 1), (1, 1, 2), (2, 1, 3)]


def plain_sweep(cell, rows, sources_of):
    def visit(node):
        heard = [
            visit(n) if n is not None else torch.zeros(2, cell.width) for n in sources_of[node]
        ]
        gates = cell.from_input(rows[node])
        gates = gates + sum(layer(h) for layer, (h, _) in zip(cell.from_states, heard, strict=True))
        admit, emit, *retain, content, highway = gates.split(cell.width)
        kept = sum(gate.sigmoid() * memory for gate, (_, memory) in zip(retain, heard, strict=True))
        memory = admit.sigmoid() * content.tanh() + kept
        state = torch.lerp(
            cell.bypass(rows[node]), emit.sigmoid() * memory.tanh(), highway.sigmoid()
        )
        return torch.stack([state, memory])

    return torch.stack([visit(node)[0] for node in range(len(rows))])


def test_levels_across_a_batch_equal_a_node_at_a_time():
    torch.manual_seed(0)
    objects = Objects.given(random_batch([7, 0, 1, 12]))
    scores, rows = [torch.rand(n, n) for n in objects.counts], torch.randn(20, 5)
    parents, children = [[None] for _ in rows], [[None, None] for _ in rows]
    for span, table in zip(objects.spans, scores, strict=True):
        for parent, side, child in binary_edges(table.numpy()):
            parents[span.start + child][0] = span.start + parent
            children[span.start + parent][side] = span.start + child
    encoder, forest = TreeEncoder(5, 7, 2, 0.5).eval(), Forest(objects, scores, input_order=True)
    for name, tensor in encoder.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(tensor)
    steps = []
    encoder.layers[0].up.register_forward_hook(lambda *call: steps.append(len(call[2])))

    found = encoder(rows, forest)

    for layer in encoder.layers:
        both = plain_sweep(layer.up, rows, children), plain_sweep(layer.down, rows, parents)
        rows = torch.cat(both, 1)
    torch.testing.assert_close(found, rows)
    assert sum(steps) == 20 and len(steps) < 12 and steps[-1] == 3  # the roots come last, together


def test_a_tree_shares_one_dropout_mask():
    torch.manual_seed(0)
    objects = Objects.given(random_batch([4, 3]))
    forest = Forest(objects, [torch.rand(4, 4), torch.rand(3, 3)], input_order=False)
    dropped = TreeEncoder(5, 64, 2, 0.5)(torch.randn(7, 5), forest) == 0
    assert [len(part.unique(dim=0)) for part in (dropped, *dropped.split([4, 3]))] == [2, 1, 1]
    assert TreeEncoder(5, 64, 1, 0.5)(torch.randn(7, 5), forest).all()


def test_the_decoder_passes_on_a_draw_in_training_and_its_best_guess_at_test():
    torch.manual_seed(0)
    trees = 1000
    objects = Objects.given(random_batch([2] * trees, size=(32, 32)))
    forest = Forest(objects, [torch.zeros(2, 2)] * trees, input_order=True)
    options = ContextOptions(embed_dim=4, hidden_dim=4, dropout=0.0)
    decoder, rows = TreeDecoder(Vocabulary(("a", "b"), ()), 1, options), torch.zeros(2 * trees, 1)
    decoder.classify.bias.data = torch.tensor([5.0, 1, 0])
    roots, told = (decoder(rows, forest).logits[start::2] for start in (0, 1))
    told_best = decoder.eval()(rows, forest).logits[1]
    share = torch.isclose(told, told_best).all(1).float().mean()
    assert share.item() == pytest.approx(roots[0, 1:].softmax(0).max().item(), abs=0.04)


def test_cells_start_orthogonal_and_inclined_to_remember():
    cell = TreeCell(9, 4, sources=2)
    for block in [*cell.from_input.weight.split(4), cell.bypass.weight]:
        torch.testing.assert_close(block @ block.t(), torch.eye(4))
    assert cell.from_states[1].bias[::4].tolist() == [0, 0, 0.5, 0.5, 0, 0]
    assert TreeCell(9, 4, sources=1).from_states[0].bias[::4].tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("as_original", [False, True])
def test_only_the_new_scorer_learns_which_objects_are_related(as_original):
    trial = HeadHarness("VCTreePredictor", Protocol.PREDCLS, {"as_original": as_original})
    model, batch = trial.model(), trial.batch([5, 5, 5])
    optimizer = torch.optim.Adam(model.head.context.scorer.parameters(), 0.01)
    related = F.pad(torch.eye(4), (1, 0, 0, 1))
    related = (related + related.t()).bool()
    for _ in range(30):
        loss = backward(model, batch)["binary_loss"]
        optimizer.step()

    logits = model.encode_objects(batch, trial.protocol).encoding.context.layout.logits[0]
    assert loss.item() == pytest.approx(
        F.binary_cross_entropy_with_logits(logits, related.float()).item(), rel=0.3
    )
    scores = logits.sigmoid()
    ordered = (scores[related][:, None] > scores[~related]).float().mean()
    assert ordered < 0.6 if as_original else ordered > 0.8
