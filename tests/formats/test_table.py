import os
import pickle
import shutil
import time

import numpy as np
import pytest

import sgg
from sgg.formats import table_cache
from sgg.formats.base import Source
from sgg.formats.table import GraphTable
from tests.formats import samples
from tests.formats.samples import expected_facts, facts, record, save_lines, write_sample


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache of its own, which takes even small files."""
    monkeypatch.setattr(table_cache, "MIN_BYTES", 0)
    monkeypatch.setenv("SGG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_selection_is_a_table_of_those_images(tmp_path):
    table = sgg.read(samples.graphs(tmp_path)).table()
    assert table.vocabulary.predicates == ("below", "holding", "on", "watching")
    assert (table.ids, table.sizes.tolist()) == (["7", "9"], [[256, 128], [64, 128]])
    last = pickle.loads(pickle.dumps(table.select([1, 0]).select([True, False])))
    assert (len(last), last[-1].id, last.vocabulary) == (1, "9", table.vocabulary)
    assert last.triplets() == {("猫", "on", "café table")}
    assert last.digest() == GraphTable.of_graphs([table[1]], table.vocabulary).digest()
    assert (len(table.select([])), table[:0].triplets()) == (0, set())
    with pytest.raises(IndexError):
        table[2]


def test_the_digest_follows_the_annotations_and_not_their_place(tmp_path):
    def digest(folder, **changes):
        scene = {"objects": [("a", [0, 0, 5, 5]), ("b", [1, 1, 5, 5])], "relations": [(0, "on", 1)]}
        line = record(**{"image_id": "1", "image": "1.jpg"} | scene | changes)
        return sgg.read(save_lines(tmp_path / folder / "g.jsonl", [line])).table().digest()

    assert digest("here") == digest("there")
    changes = [
        {},
        {"image_id": "2"},
        {"size": (9, 9)},
        {"relations": [(1, "on", 0)]},
        {"relations": [(0, "in", 1)]},
        {"objects": [("a", [0, 0, 5, 6]), ("b", [1, 1, 5, 5])]},
    ]
    assert len({digest("here", **change) for change in changes}) == len(changes)


def test_a_cached_file_is_not_parsed_again_and_still_tells_its_counts(cache, tmp_path, monkeypatch):
    path = write_sample(samples.genome_scene_graphs, tmp_path / "data")
    sgg.read(path).table()
    for name in ("json", "head", "outline"):
        monkeypatch.delattr(Source, name)
    again = sgg.read(path)
    assert (facts(again), again.format_name) == (expected_facts(), "visual-genome")
    assert again.counts == {"names put in lower case": 4}


def test_a_cached_table_pickles_as_its_path(cache, tmp_path):
    lines = [record(n, [("a", [0, 0, n, n])] * 20) for n in range(500)]
    table = sgg.read(save_lines(tmp_path / "g.jsonl", lines)).table()
    pickled = pickle.dumps(table)
    assert len(pickled) < 1000
    assert pickle.loads(pickled)[499].boxes[19].tolist() == [0, 0, 499, 499]


@pytest.mark.parametrize("name", ["annotations_train.json", "objects.json"])
def test_the_cache_notices_a_change_that_keeps_size_and_date(name, cache, tmp_path):
    path = write_sample(samples.vrd, tmp_path / "data")
    before = facts(sgg.read(path))
    file = path.with_name(name)
    status = file.stat()
    time.sleep(0.02)  # a file system's clock may tick only this often
    file.write_bytes(file.read_bytes().replace(b"kite", b"bird").replace(b"120", b"119"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert facts(sgg.read(path)) != before


def test_the_cache_notices_photos_that_arrive_later(cache, tmp_path):
    folder = tmp_path / "data"
    path = samples.user_vg150(folder)
    (folder / "VG_100K").mkdir()
    assert not sgg.read(path).table()[0].image.exists()
    photo = samples.save_photo(folder / "VG_100K_2/7.jpg", (4, 4))
    assert sgg.read(path).table()[0].image == photo


def test_a_damaged_or_unwritable_cache_costs_only_time(cache, tmp_path, caplog):
    path = samples.gqa(tmp_path / "data")
    sgg.read(path).table()
    (arrays,) = cache.glob("tables/*.npy")
    arrays.write_bytes(arrays.read_bytes()[:-200])
    assert facts(sgg.read(path)) == expected_facts()
    shutil.rmtree(cache)
    cache.touch()
    assert facts(sgg.read(path)) == expected_facts()
    assert "is not cached" in caplog.text


def test_old_tables_do_not_pile_up(cache, tmp_path):
    for count in range(1, 5):
        path = save_lines(tmp_path / "data/g.jsonl", map(record, range(count)))
        assert len(sgg.read(path).table()) == count
    assert len(list(cache.glob("tables/*.npy"))) == 2


def test_zeros_in_a_cached_table_are_noticed_and_mended(cache, tmp_path, caplog):
    lines = [record(n, [("a", [1, 2, 30, 40])] * 20) for n in range(50)]
    path = save_lines(tmp_path / "g.jsonl", lines)
    digest = sgg.read(path).table().digest()
    (arrays,) = cache.glob("tables/*.npy")
    with arrays.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    assert [sgg.read(path).table().digest() for _ in range(2)] == [digest] * 2
    assert caplog.text.count("its cached table is damaged") == 1


def test_a_cached_table_still_gives_its_warnings(cache, tmp_path, caplog):
    samples.save_photo(tmp_path / "a/1.jpg", (4, 4))
    lines = [record(name, image=f"{name}/1.jpg") for name in "ab"]
    path = save_lines(tmp_path / "g.jsonl", lines)
    for times in (1, 2):
        source = sgg.read(path, images=tmp_path / "a")
        assert source.table().ids == source.table().ids == ["a", "b"]
        assert caplog.text.count("photo b/1.jpg") == times


@pytest.mark.slow
def test_a_table_over_2_gb_is_stored(tmp_path):
    arrays = {"large": np.zeros(2**31 + 3, np.uint8), "after": np.arange(6).reshape(3, 2)}
    table_cache._save_arrays(path := tmp_path / "table.npy", arrays)
    mapped = table_cache._MappedArrays(path)
    assert len(mapped["large"]) == 2**31 + 3 and (mapped["after"] == arrays["after"]).all()
    path.unlink()
