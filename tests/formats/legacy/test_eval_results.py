import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

import sgg
from sgg.formats.vocabulary_file import vg150
from sgg.structures.errors import DataError, SggError
from sgg.structures.graph import names
from tests.evaluation.simulation import World
from tests.formats.original_outputs import eval_results, reference, save


@pytest.fixture(scope="module")
def sgdet():
    return tuple(graphs[:8] for graphs in reference("sgdet"))


def scored(truth, predictions, protocol="sgdet", **options):
    return sgg.score(truth, predictions, protocol, vocabulary=vg150(), **options).metrics


@pytest.mark.parametrize(("protocol", "zipped"), [("sgdet", False), ("predcls", True)])
def test_scores_as_the_graphs_that_it_was_made_from(tmp_path, protocol, zipped):
    truths, predictions = reference(protocol)
    path = save(eval_results(truths, predictions), tmp_path / "eval_results.pytorch", zipped)
    assert sgg.score(path, path, protocol).metrics == scored(truths, predictions, protocol)


def test_images_are_joined_by_position_or_by_visual_info(tmp_path, sgdet):
    truths, expected = sgdet[0], scored(*sgdet)
    path = save(eval_results(*sgdet), tmp_path / "eval_results.pytorch")
    assert scored(truths, path) == expected
    with pytest.raises(DataError, match=r"groundtruths\[0\] does not have the objects"):
        scored(truths[::-1], path)
    info = [{"img_file": f"/elsewhere/VG_100K/{truth.id}.jpg"} for truth in truths]
    (tmp_path / "visual_info.json").write_text(json.dumps(info))
    assert scored(truths[::-1], path) == expected
    assert [graph.id for graph in sgg.read(path)] == [truth.id for truth in truths]


@pytest.mark.parametrize(
    ("rules", "ks"), [("vg150", [20, 100]), ("vg150", [700]), ("openimages", [100])]
)
def test_keeping_only_the_best_of_dense_scores_changes_no_figure(tmp_path, rules, ks):
    world = World(vg150(), seed=0)
    truths, predictions = [world.truth(number) for number in range(6)], []
    pairs = np.argwhere(~np.eye(20, dtype=bool))
    for truth in truths:
        scores = world.random.random((len(pairs), 1)) ** 8 * world.random.random((len(pairs), 50))
        annotated = (pairs[:, None] == truth.pairs).all(2).any(1)
        scores[annotated, :3] = world.random.random((annotated.sum(), 3))
        everything = {
            "pairs": pairs.repeat(50, 0),
            "predicates": names(vg150().predicates * len(pairs)),
            "relation_scores": scores.ravel().astype(np.float32),
        }
        predictions.append(replace(world.prediction(truth, objects=20), **everything))
    path = save(eval_results(truths, predictions), tmp_path / "eval_results.pytorch")
    expected = scored(truths, predictions, rules=rules, ks=ks)
    assert scored(truths, path, rules=rules, ks=ks) == expected and min(expected.values()) > 0
    assert len(next(iter(sgg.read(path))).pairs) < len(pairs) + 200


def test_the_stand_in_pair_of_a_lone_box_is_no_relation(tmp_path, sgdet):
    content = eval_results(*sgdet)
    fields = content["predictions"][0].extra_fields
    fields |= {"rel_pair_idxs": torch.zeros(1, 2).long(), "pred_rel_scores": torch.ones(1, 51)}
    assert not len(next(iter(sgg.read(save(content, tmp_path / "results")))).pairs)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("pred_rel_scores", lambda t: t * torch.nan, "pred_rel_scores holds NaN"),
        ("pred_rel_scores", lambda t: t[:, :31], "pred_rel_scores has the shape"),
        ("pred_labels", lambda t: t * 0 + 151, "pred_labels holds 151"),
        ("rel_pair_idxs", lambda t: t * 0 + 99, "rel_pair_idxs holds the index 99"),
        ("pred_scores", lambda t: None, "pred_scores "),
    ],
)
def test_a_bad_entry_is_named(tmp_path, sgdet, key, change, message):
    content = eval_results(*sgdet)
    fields = content["predictions"][3].extra_fields
    fields[key] = change(fields[key])
    with pytest.raises(DataError, match=rf"results: predictions\[3\]: {message}"):
        scored(sgdet[0], save(content, tmp_path / "results"))


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = save({"groundtruths": [MakesAFolder()], "predictions": []}, tmp_path / "results")
    with pytest.raises(SggError):
        list(sgg.read(path))
    assert not (tmp_path / "made").exists()


def test_predicted_attributes_are_named(tmp_path, sgdet):
    content = eval_results(*sgdet)
    first = content["predictions"][0]
    first.extra_fields["pred_attributes"] = torch.zeros(len(first.bbox), 201)
    first.extra_fields["pred_attributes"][1, [1, 200]] = torch.tensor([0.625, 0.75])
    graph, other, *_ = sgg.read(save(content, tmp_path / "eval_results.pytorch"))
    assert graph.attributes[:2] == ((), ("american", "white")) and other.attributes is None
    assert graph.attribute_scores[1] == (0.75, 0.625)
