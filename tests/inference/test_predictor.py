import gc
import itertools
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.cli.main import main
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.formats.vocabulary_file import vg150
from sgg.io.text import read_json
from sgg.structures.errors import CheckpointError, ConfigError, DataError, PhotoError
from tests import tiny
from tests.inference.stand_ins import (
    EVERYTHING,
    FREQUENCY,
    LABELS,
    MOTIFS,
    content,
    picture,
    save_model,
    save_photos,
    some_boxes,
)
from tests.reference.recorded import CASES, CONFIG, HERE


@pytest.fixture(scope="module")
def model(untrained):
    return sgg.load(untrained)


def test_the_default_is_the_start_of_everything(model):
    everything = model.predict(picture(), **EVERYTHING)
    count = len(everything.boxes)
    assert len(everything.pairs) > 100
    assert len({*map(tuple, everything.pairs)}) == len(everything.pairs) <= count * (count - 1)
    assert (everything.pairs[:, 0] != everything.pairs[:, 1]).all()
    assert (np.diff(everything.triplet_scores()) <= 0).all()
    assert {*everything.labels} <= {*LABELS}
    assert {*everything.predicates} <= {*model.vocabulary.predicates}

    usual, full = model.predict(picture()), model.predict(picture(), top=None)
    assert 7 < len(usual.pairs) <= 100  # so that the cuts below leave something out
    assert model.predict(picture(), top=7).to_text() == usual.to_text(7) == full.to_text(7)
    least = full.triplet_scores()[6]
    assert model.predict(picture(), min_score=least).to_text() == full.to_text(7)


def test_boxes_are_in_the_pixels_of_the_photo(model):
    small = model.predict(picture(size=(120, 80)), **EVERYTHING)
    large = model.predict(picture(size=(1200, 800)), **EVERYTHING)
    assert (large.width, large.height) == (1200, 800)
    assert 1100 < large.boxes[:, 2].max() <= 1200 and 100 < small.boxes[:, 2].max() <= 120


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_rotation_tag_gives_the_upright_graph(model, tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture().transpose(Image.Transpose[stored]).save(tmp_path / "turned.png", exif=exif)
    assert content(model.predict(tmp_path / "turned.png")) == content(model.predict(picture()))


def test_a_frame_gives_the_graph_of_its_file_whatever_comes_with_it(model, tmp_path):
    frames = [picture(n, (96, 64) if n < 2 else (50, 120)) for n in range(4)]
    for n, frame in enumerate(frames):
        frame.save(tmp_path / f"{n}.png")
    alone = [content(model.predict(np.asarray(frame))) for frame in frames]
    assert alone[0] != alone[1]
    assert [*map(content, model.predict_many(tmp_path))] == alone
    assert [*map(content, model.predict_many(frames[::-1]))] == alone[::-1]
    assert len([*tmp_path.iterdir()]) == 4


def test_a_camera_may_reuse_its_buffer(model):
    def camera():
        buffer = np.empty((64, 96, 3), np.uint8)
        for seed in itertools.count():
            buffer[:] = picture(seed)
            yield buffer

    for seed, graph in zip(range(3), model.predict_many(camera()), strict=False):
        assert (graph.id, content(graph)) == (str(seed), content(model.predict(picture(seed))))


def test_no_frame_is_kept(model):
    frames = [picture(seed) for seed in range(3)]
    alive = [weakref.ref(frame) for frame in frames]
    graphs = list(model.predict_many(frames))
    del frames
    gc.collect()
    assert len(graphs) == 3 and not any(frame() for frame in alive)


def test_paths_are_drawn_only_a_few_ahead(model, tmp_path):
    paths = iter(sorted(save_photos(tmp_path, 12).iterdir()))
    assert next(model.predict_many(paths)).id == "0000.png"
    assert 7 <= len([*paths]) < 11


def test_ids_are_paths_below_the_common_folder(model, tmp_path):
    paths = [save_photos(tmp_path / name, 1) / "0000.png" for name in "ba"]
    assert [graph.id for graph in model.predict_many(paths)] == ["b/0000.png", "a/0000.png"]
    assert model.predict(str(paths[0])).id == "0000.png"


def test_a_broken_photo_raises_or_is_handed_over(model, tmp_path):
    (save_photos(tmp_path, 3) / "0001.png").write_bytes(b"no")
    with pytest.raises(PhotoError, match=r"0001\.png"):
        list(model.predict_many(tmp_path))
    failed = {}
    graphs = model.predict_many(tmp_path, on_error=failed.__setitem__)
    assert [graph.id for graph in graphs] == ["0000.png", "0002.png"]
    assert [*failed] == ["0001.png"]


def test_a_channels_first_array_is_refused(model):
    with pytest.raises(PhotoError, match=r"\(3, 64, 96\).*height, width, 3"):
        model.predict(np.zeros((3, 64, 96), np.uint8))


@pytest.mark.parametrize("head", [{}, MOTIFS, FREQUENCY], ids=["causal", "motifs", "frequency"])
@pytest.mark.parametrize("count", [0, 1])
def test_no_object_or_one_has_no_relation(tmp_path, head, count):
    path = save_model(tmp_path / "model.pth", "sgdet", head)
    few = {"MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 1, "MODEL.ROI_HEADS.SCORE_THRESH": 1 - count}
    model = sgg.load(path, settings=few)
    for graph in (
        model.predict(picture(), **EVERYTHING),
        model.predict(picture(), some_boxes(count)),
        model.predict(picture(), some_boxes(count), LABELS[:count]),
    ):
        assert (len(graph.boxes), len(graph.pairs)) == (count, 0)


@pytest.mark.parametrize("labelled", [0, 20, 36])
def test_given_boxes_come_back_as_they_are(model, labelled):
    boxes = [*some_boxes(33), [3, 3, 3, 3], [-20, -20, 500, 500], [-20, -20, 500, 500]]
    labels = [LABELS[n % 3] for n in range(labelled)] + [None] * (36 - labelled)
    ids = [f"track {n}" for n in range(36)]
    graph = model.predict(picture(), torch.tensor(boxes), labels, object_ids=ids, top=None)
    assert graph.boxes.tolist() == boxes and [*graph.object_ids] == ids
    assert graph.labels[:labelled].tolist() == labels[:labelled]
    assert {*graph.labels} <= {*LABELS} and len(graph.pairs) == 36 * 35
    if labelled < 36:
        assert (graph.object_scores < 1).tolist() == [label is None for label in labels]


def test_given_scores_enter_the_ranking(model):
    boxes, labels = some_boxes(3), LABELS[:3]
    doubted = model.predict(picture(), boxes, labels).pairs[0, 0]
    scores = [0.01 if row == doubted else 1 for row in range(3)]
    assert doubted not in model.predict(picture(), boxes, labels, scores=scores).pairs[:2]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labels": [LABELS[0], "unicorn"]}, "does not know 'unicorn'"),
        ({"labels": [LABELS[0]]}, "2 boxes, and labels"),
        ({"labels": [1, 2]}, "label 1 is not a name"),
        ({"scores": [0.5, 70]}, "outside 0 to 1"),
        ({"boxes": [[1, 2, 3]]}, r"shape \(1, 3\)"),
        ({"boxes": [[1, 2, 3, float("nan")]]}, "not finite"),
        ({"boxes": [[50, 50, 10, 10]]}, "object 0.*inverted"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.9]]}, "fractions"),
        ({"boxes": some_boxes(501)}, "limit is 500"),
    ],
)
def test_bad_boxes_are_explained(model, given, message):
    with pytest.raises(DataError, match=message):
        model.predict(picture(), **{"boxes": some_boxes(2)} | given)


def test_renamed_labels_act_as_the_models_and_come_back_as_given(model, untrained):
    renaming = sgg.load(untrained, rename={"thing": LABELS[1]})
    graph = renaming.predict(picture(), some_boxes(2), [LABELS[0], "thing"])
    expected = model.predict(picture(), some_boxes(2), LABELS[:2])
    assert graph.labels.tolist() == [LABELS[0], "thing"]
    assert graph.relation_scores.tolist() == expected.relation_scores.tolist()


def test_a_function_can_be_the_detector(model, untrained):
    boxes = [[5, 5, 30, 30], [40, 10, 90, 60], [41, 10, 90, 60]]
    labels, scores = [LABELS[2], LABELS[0], LABELS[0]], [0.25, 0.75, 0.5]

    def as_dict(photo):
        assert (photo.mode, photo.size) == ("RGB", (96, 64))
        return {"boxes": np.array(boxes), "labels": labels, "scores": torch.tensor(scores)}

    expected = model.predict(picture(), boxes[1::-1], labels[1::-1], scores=scores[1::-1])
    for detector in (as_dict, lambda photo: (boxes, labels, scores)):
        graph = sgg.load(untrained, detector=detector).predict(picture(), keep_mirrored=True)
        assert content(graph) == content(expected)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (None, "gave no boxes"),
        ({"boxes": []}, "gave no boxes"),
        ((some_boxes(1), ["elf"]), "'elf'"),
    ],
)
def test_a_functions_bad_answer_is_explained(untrained, found, message):
    with pytest.raises(DataError, match=message):
        sgg.load(untrained, detector=lambda photo: found).predict(picture())


def test_a_model_is_not_asked_for_what_it_never_learnt(tmp_path):
    model = sgg.load(save_model(tmp_path / "model.pth", "predcls", tasks=["predcls"]))
    assert len(model.predict(picture(), some_boxes(2), LABELS[:2]).pairs) == 2
    with pytest.raises(ConfigError, match=r"trained for predcls.*--boxes or --detector"):
        model.predict(picture())
    with pytest.raises(DataError, match="object 0: has no label"):
        model.predict(picture(), some_boxes(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tops": 3}, "Did you mean 'top'"),
        ({"top": -1}, "top is -1"),
        ({"min_score": 30}, "from 0 to 1"),
        ({"labels": ["man"]}, "Give boxes too"),
    ],
)
def test_a_bad_option_is_explained(model, options, message):
    with pytest.raises(ConfigError, match=message):
        model.predict(picture(), **options)


def test_a_copied_run_folder_works_and_a_named_file_wins(model, untrained, tmp_path):
    shutil.copy(untrained, tmp_path)
    (tmp_path / "last_checkpoint").write_text("/gone/run/model_final.pth")
    other = save_model(tmp_path / "other.pth", "sgdet", seed=1)
    expected = content(model.predict(picture()))
    assert content(sgg.load(tmp_path).predict(picture())) == expected
    assert content(sgg.load(other).predict(picture())) != expected


def test_wrong_weights_are_refused(untrained, tmp_path):
    cut = tmp_path / "cut.pth"
    cut.write_bytes(untrained.read_bytes()[:5000])
    for path, settings, message in (
        (cut, {}, r"cut\.pth"),
        (tmp_path / "none.pth", {}, "no such checkpoint"),
        (save_model(tmp_path / "detector.pth", "detector"), {}, "detector alone"),
        (
            untrained,
            MOTIFS | {f"{tiny.HEAD}.CAUSAL.EFFECT_TYPE": "none"},
            "CausalAnalysisPredictor.*MotifPredictor",
        ),
    ):
        with pytest.raises(CheckpointError, match=message):
            sgg.load(path, settings=settings)


def test_the_originals_folder_gives_its_recorded_graph(recorded_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path / "nothing"))
    case = CASES["custom_causal_motifs_sum_tde"]
    theirs = {"MODEL.DEVICE": "cuda", "GLOVE_DIR": "/home/them", "OUTPUT_DIR": "/home/them/run"}
    config = make_config(read_config_file(CONFIG), read_overrides(case["overrides"]), theirs)
    (tmp_path / "config.yml").write_text(config.dump())
    (tmp_path / "last_checkpoint").write_text("/home/them/run/model_0028000.pth")
    shutil.copy(recorded_weights(case), tmp_path / "model_0028000.pth")

    graph = sgg.load(tmp_path).predict(HERE / "data/custom/b.jpg", **EVERYTHING)
    recorded, names = read_json(HERE / case["predictions"])["0"], vg150()
    assert graph.labels.tolist() == [names.objects[n - 1] for n in recorded["bbox_labels"]]
    shrink = min(graph.width, graph.height) / 384
    assert np.allclose(graph.boxes, np.array(recorded["bbox"]) * shrink, rtol=0.003, atol=0.5)
    assert len(graph.pairs) == case["num_pairs"]["data/custom/b.jpg"]
    ours = dict(zip(map(tuple, graph.pairs.tolist()), graph.predicates, strict=True))
    assert [ours[tuple(pair)] for pair in recorded["rel_pairs"]] == [
        names.predicates[n - 1] for n in recorded["rel_labels"]
    ]


def test_one_photo_given_as_many_is_one_photo(untrained):
    model = sgg.load(untrained)
    frame = np.asarray(picture())
    for photos, count in ((picture(), 1), (frame, 1), (np.stack([frame, frame]), 2)):
        graphs = model.predict_many(photos)
        assert [(graph.width, graph.height) for graph in graphs] == [(96, 64)] * count


def test_a_tensor_that_numpy_cannot_take_is_explained(untrained):
    with pytest.raises(PhotoError, match="Give a NumPy array"):
        sgg.load(untrained).predict(torch.zeros(8, 8, 3, device="meta"))


def test_boxes_and_labels_of_the_wrong_kind_are_explained(untrained):
    model = sgg.load(untrained)
    with pytest.raises(DataError, match="labels is not a list"):
        model.predict(picture(), some_boxes(2), iter(LABELS))
    for boxes in ("boxes.jsonl", [some_boxes(2)]):
        with pytest.raises(ConfigError, match=r"boxes=sgg\.read"):
            next(model.predict_many(boxes=boxes))


def test_a_photo_that_is_named_twice_gets_two_ids(model, tmp_path):
    first, second = sorted(save_photos(tmp_path, 2).iterdir())
    for paths in ([first, second, first], iter([first, second, first])):
        graphs = list(model.predict_many(paths, top=1))
        assert [graph.id for graph in graphs] == ["0000.png", "0001.png", "0000.png#2"]
        assert graphs[2].image == first


def test_pairs_that_cannot_be_shown_are_not_scored(untrained):
    model = sgg.load(untrained, settings={"TEST.RELATION.PAIRS_PER_CHUNK": 4})
    rows = []
    head = model.pipeline.model.head
    head.register_forward_hook(lambda _, __, scores: rows.append(len(scores.logits)))
    everything = model.predict(picture(), **EVERYTHING)
    assert sum(rows) == len(everything.pairs)
    rows.clear()
    few = model.predict(picture(), **EVERYTHING | {"max_objects": 4})
    assert sum(rows) == len(few.pairs) < len(everything.pairs)
    assert model.predict(picture(), **EVERYTHING | {"top": 10}).to_text() == everything.to_text(10)


@pytest.mark.parametrize("detector", [None, lambda photo: (some_boxes(3), LABELS[:3])])
def test_a_graphs_recorded_size_is_the_frame_of_its_detections(untrained, tmp_path, detector):
    """The photo is a smaller copy, and the ground truth is in the recorded frame."""
    model, (photo,) = sgg.load(untrained, detector=detector), save_photos(tmp_path, 1).iterdir()
    recorded = replace(sgg.SceneGraph.empty("a", photo), width=192, height=128)
    small, large = model.predict_many([photo, recorded], **EVERYTHING | {"max_objects": 3})
    assert (small.width, small.height, large.width, large.height) == (96, 64, 192, 128)
    assert len(large.boxes) == 3 and large.boxes == pytest.approx(2 * small.boxes)


def test_the_command_keeps_a_data_files_recorded_size(untrained, tmp_path):
    save_photos(tmp_path, 1)
    record = {"id": "a", "image": "0000.png", "width": 192, "height": 128, "objects": []}
    data, out = tiny.write_records(tmp_path / "data.jsonl", [record]), tmp_path / "out.jsonl"
    assert main(["predict", str(data), "--model", str(untrained), "--out", str(out)]) == 0
    assert [(graph.width, graph.height) for graph in sgg.read(out)] == [(192, 128)]
