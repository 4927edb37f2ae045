import json
import random

import h5py
import numpy as np
import pytest

import sgg
from sgg.config.build.datasets import is_vg150
from sgg.formats.builtin.vg150 import Vg150
from sgg.formats.catalog import is_catalog_name, zero_shot_file
from sgg.io.images import photo_size
from sgg.structures.errors import DataError
from sgg.structures.vocabulary import Vocabulary
from tests.formats.samples import record, save_json, save_lines, save_photo, user_vg150

NAME = "VG_stanford_filtered_with_attribute"
VOCABULARY = Vocabulary(("b", "a"), ("on", "by"))
A, TOUCHING, APART = [10, 10, 20, 20], [20, 10, 30, 20], [21, 10, 30, 20]


def graphs_of(folder, lines):
    return list(sgg.read(save_lines(folder / "given.jsonl", lines)))


def pair(image_id, second=TOUCHING, relations=((0, "on", 1),)):
    return record(image_id, [("a", A), ("b", second)], relations, (1024, 512))


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    """The original's files, with a pool of six images and a test split of two."""
    pool = [
        pair(1, relations=()),
        pair(2),
        record(3),
        pair(4, APART),
        pair(5, relations=[(0, "on", 1)] * 2),
        pair(6, APART),
    ]
    splits = {"train": pool, "test": [pair(7, APART), pair(8, relations=())]}
    folder = tmp_path / "vg"
    Vg150().write(
        folder, {s: graphs_of(tmp_path, lines) for s, lines in splits.items()}, VOCABULARY
    )
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path))
    return folder


@pytest.mark.parametrize(
    ("split", "settings", "ids"),
    [
        ("val", {}, "24"),
        ("train", {}, "56"),
        ("test", {}, "7"),
        ("val", {"relations": False}, "12"),
        ("train", {"relations": False}, "456"),
        ("test", {"relations": False}, "78"),
        ("train", {"overlapping_only": True}, "5"),
        ("val", {"overlapping_only": True}, "24"),
        ("test", {"overlapping_only": True}, "7"),
        ("train", {"val_images": 0}, "2456"),
        ("val", {"val_images": 0}, "2456"),
    ],
)
def test_splits_and_filters(catalog, split, settings, ids):
    settings = {"relations": True, "val_images": 2} | settings
    assert sgg.read(catalog, split=split, **settings).table(sized=True).ids == list(ids)
    assert sgg.read(f"{NAME}_{split}", split="test", **settings).table(sized=True).ids == list(ids)


def test_what_is_filtered_is_counted_and_repeats_are_kept(catalog, caplog):
    caplog.set_level("INFO")
    (graph,) = sgg.read(f"{NAME}_train", val_images=1, overlapping_only=True)
    assert graph.pairs.tolist() == [[0, 1], [0, 1]]
    assert "having no box: 1" in caplog.text
    assert "no related boxes overlap: 2" in caplog.text


def test_a_conversion_keeps_every_image_in_the_split_that_it_would_be_in(catalog):
    ids = [
        sgg.read(catalog, split=s, val_images=2, keep_all=True).table().ids
        for s in ("val", "train")
    ]
    assert ids == [list("1234"), list("56")]


def test_a_validation_cut_that_takes_everything_is_refused(catalog):
    with pytest.raises(DataError, match=r"only 4\. Lower DATASETS\.VG_VAL_IMAGES"):
        list(sgg.read(f"{NAME}_train", val_images=4))


def test_integer_corners_are_truncated_then_scaled_and_clamped(tmp_path):
    boxes = [[10, 10, 5, 4], [2, 2, 5, 5], [1000, 600, 100, 40], [8, 8, 8, 8], [8, 8, 8, 8]]
    first, _ = sgg.read(user_vg150(tmp_path, boxes_1024=np.array(boxes, np.int32)))
    # The photo is 256 × 128, so a unit is a quarter of a pixel. The last box is empty, and kept.
    assert (first.boxes * 4).tolist() == [[7, 8, 12, 12], [0, 0, 5, 5], [950, 508, 1020, 508]]


def test_the_corrupted_ids_have_no_row_unless_every_id_has_one(tmp_path):
    path = user_vg150(tmp_path)

    def ids_given(listed):
        index = [{"image_id": image_id, "width": 9, "height": 9} for image_id in listed]
        save_json(tmp_path / "image_data.json", index)
        return sgg.read(path).table().ids

    assert ids_given([1592, 1, 1722, 4616, 4617, 2]) == ["1", "2"]
    assert ids_given([1592, 1]) == ["1592", "1"]
    with pytest.raises(DataError, match=r"lists 3 images, but VG-SGG\.h5 has 2 rows"):
        ids_given([1, 2, 3])


def test_photos_lie_in_either_folder(catalog):
    photos = [save_photo(catalog / name, (4, 4)) for name in ("VG_100K/7.jpg", "VG_100K_2/8.jpg")]
    assert [graph.image for graph in sgg.read(f"{NAME}_test", relations=False)] == photos


def test_the_catalog(catalog):
    assert is_catalog_name(f"{NAME}_val") and not is_catalog_name(NAME)
    assert is_vg150(f"{NAME}_val") and is_vg150(catalog)
    assert not is_vg150(catalog.parent / "given.jsonl")
    assert zero_shot_file(f"{NAME}_test") is None
    (catalog / "zeroshot_triplet.pytorch").touch()
    assert zero_shot_file(f"{NAME}_test") == catalog / "zeroshot_triplet.pytorch"
    assert zero_shot_file(str(catalog)) is None
    with pytest.raises(DataError, match=r"needs .*VG-SGG\.h5, .*VG-SGG-dicts\.json\. Put"):
        sgg.read("VG_stanford_filtered_test")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [1, 2, 3, 5, 1]}, "row 1, image 9, object 0: `labels` holds 5.*from 1 to 4"),
        ({"predicates": [1, 0, 1, 1]}, "image 7, relation 1: `predicates` holds 0"),
        ({"relationships": [[0, 1]] * 4}, "image 9, relation 0: `relationships` holds 0.*3 to 4"),
        ({"img_to_last_box": [2, 5]}, "image 9: names boxes 3 to 5 of 5"),
        ({"boxes_1024": [[5, 5, 0, 4]] * 5}, r"object 0: `boxes_1024` holds \[5, 5, 0, 4\]"),
        ({"labels": [1, 2]}, r"`labels` has shape \(2,\)"),
        ({"split": None}, "no array of numbers named `split`"),
    ],
)
def test_faults_name_the_image(change, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        list(sgg.read(user_vg150(tmp_path, **change)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_fuzzed_arrays_and_cut_files_are_read_or_refused(tmp_path):
    draw, refused = random.Random(0), 0
    path = user_vg150(tmp_path)
    whole = path.read_bytes()
    with h5py.File(path) as file:
        arrays = {name: file[name][()] for name in file if file[name].size}
    for _ in range(80):
        name = draw.choice(sorted(arrays))
        odd = draw.choice([-1, -7, 0, 3, 2**31, 2**62, 0.5, np.nan, np.inf])
        spoiled = arrays[name].astype(type(odd))
        spoiled.flat[draw.randrange(spoiled.size)] = odd
        shapes = [spoiled, spoiled, spoiled[1:], spoiled[..., None], spoiled[:0], "text", 1]
        user_vg150(tmp_path, **{name: draw.choice(shapes)})
        if draw.random() < 0.1:
            path.write_bytes(whole[: draw.randrange(8, len(whole))])
        try:
            assert all(np.isfinite(graph.boxes).all() for graph in sgg.read(path))
        except DataError as error:
            assert str(tmp_path) in str(error)
            refused += 1
    assert 0 < refused < 80


def test_the_written_files_have_the_originals_names_and_types(catalog):
    with h5py.File(catalog / "VG-SGG-with-attri.h5") as file:
        layout = {name: (file[name].dtype.name, file[name].shape[1:]) for name in file}
        assert file["img_to_first_box"][2] == file["img_to_last_rel"][0] == -1
    ranges = {f"img_to_{end}_{kind}" for end in ("first", "last") for kind in ("box", "rel")}
    assert layout == dict.fromkeys({"split", *ranges}, ("int32", ())) | {
        "boxes_1024": ("int32", (4,)),
        "boxes_512": ("int32", (4,)),
        "relationships": ("int32", (2,)),
        "labels": ("int64", (1,)),
        "predicates": ("int64", (1,)),
        "attributes": ("int64", (10,)),
    }
    dictionary = json.loads((catalog / "VG-SGG-dicts-with-attri.json").read_text())
    assert (dictionary["label_to_idx"], dictionary["attribute_to_idx"]) == ({"b": 1, "a": 2}, {})
    assert json.loads((catalog / "image_data.json").read_text())[0]["image_id"] == 1


@pytest.mark.parametrize("size", [(333, 500), (4000, 3000)])
def test_a_round_trip_is_within_half_a_unit_of_the_frame(size, tmp_path):
    draw = np.random.default_rng(0)
    corners = np.sort(draw.uniform(0, 0.45, (200, 2, 2)) + np.array([[0], [0.5]]), axis=1) * size
    line = record(
        "007", [("a", box) for box in corners.reshape(-1, 4).tolist()], [(3, "by", 1)], size
    )
    line["objects"][1]["attributes"] = ["red", "old"]
    (before,) = graphs_of(tmp_path, [line])
    Vg150().write(tmp_path, {"val": [before]}, VOCABULARY)
    (after,) = sgg.read(tmp_path, split="val")
    assert np.abs(after.boxes - before.boxes).max() <= max(size) / 2048 + 1e-3
    assert (after.id, after.pairs.tolist(), after.attributes) == (
        "007",
        [[3, 1]],
        before.attributes,
    )
    assert not list(sgg.read(tmp_path, split="train"))


def test_photos_are_written_upright_because_the_original_ignores_exif(tmp_path):
    plain = save_photo(tmp_path / "a.jpg", (100, 80))
    save_photo(tmp_path / "b.jpg", (80, 100), orientation=6)
    graphs = graphs_of(tmp_path, [record(1, image="a.jpg"), record(2, image="b.jpg")])
    sgg.write(tmp_path / "out", graphs, to="vg150")
    assert (tmp_path / "out/VG_100K/1.jpg").read_bytes() == plain.read_bytes()
    assert photo_size(tmp_path / "out/VG_100K/2.jpg", upright=False) == (100, 80)


def test_ids_that_lead_out_of_the_photo_folder_are_shortened(tmp_path, caplog):
    photo = save_photo(tmp_path / "a.jpg", (100, 80))
    ids = ["../photos/a.jpg", "/home/me/b", "..\\c", "plain/d"]
    graphs = graphs_of(tmp_path, [pair(name) | {"image": "a.jpg"} for name in ids])
    sgg.write(tmp_path / "out", graphs, to="vg150")
    assert "'../photos/a.jpg' to 'photos/a.jpg' (images: 3)" in caplog.text
    written = list(sgg.read(tmp_path / "out"))
    assert [graph.id for graph in written] == ["photos/a.jpg", "home/me/b", "c", "plain/d"]
    for graph in written:
        assert graph.image.is_relative_to(tmp_path / "out/VG_100K")
        assert graph.image.read_bytes() == photo.read_bytes()
    with pytest.raises(DataError, match=r"cannot: '\.\./x'"):
        sgg.write(tmp_path / "clash", graphs_of(tmp_path, [pair("../x"), pair("x")]), to="vg150")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (record("../.."), "names its own file below VG_100K"),
        (record("x" * 252), "names its own file below VG_100K"),
        (record(1, size=None), "need sizes"),
        (record(1, [("a", [9, 9, 2, 2])]), "inverted"),
    ],
)
def test_what_the_files_cannot_hold_is_refused_before_anything_is_written(line, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        sgg.write(tmp_path / "out", graphs_of(tmp_path, [line]), to="vg150")
    assert not (tmp_path / "out").exists()
