import gzip
import random
import tracemalloc

import pytest

from sgg.cli.main import main
from sgg.io import text
from sgg.structures.errors import DataError

MB = 2**20
NOISE = random.Random(0).randbytes(MB // 2).hex().encode()


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(text, "_SMALL", 4 * MB)
    monkeypatch.setattr(text, "MAX_BYTES", 64 * MB)


def gzipped(path, start, filler, megabytes):
    """Gzip reads members that follow one another as one text."""
    member = gzip.compress((filler * MB)[:MB] if len(filler) < MB else filler)
    path.write_bytes(gzip.compress(start) + member * megabytes)
    return path


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("coco.json.gz", b'{"images": [', b" "),
        ("list.json.gz", b"[", b"0,"),
        ("graphs.jsonl.gz", b'{"id": 1, "objects": [', b"\n"),
        ("triplets.csv.gz", b"subject,predicate,object\n", b"a,b,c\n"),
    ],
)
def test_a_gzip_file_that_swells_is_refused(name, start, filler, tmp_path, capsys):
    assert main(["data", "check", str(gzipped(tmp_path / name, start, filler, 5000))]) == 2
    assert f"{name}: unpacks to over 200 times its size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("filler", "megabytes"), [(b" ", 5000), (NOISE, 65)], ids=["ratio", "size"]
)
def test_a_text_past_the_limit_is_refused_without_being_kept(filler, megabytes, tmp_path):
    path = gzipped(tmp_path / "a.json.gz", NOISE, filler, megabytes)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"a\.json\.gz: .* limit"):
            text.read_text(path)
        assert tracemalloc.get_traced_memory()[1] < 10 * MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("filler", "megabytes"), [(b" ", 3), (NOISE, 6)], ids=["small", "ordinary"]
)
def test_a_gzip_file_within_the_limits_is_read_whole(filler, megabytes, tmp_path):
    path = gzipped(tmp_path / "a.json.gz", b"[", filler, megabytes)
    assert text.read_text(path).encode() == gzip.decompress(path.read_bytes())
