import os
import sys

import pytest

from sgg.io.image_paths import find_photos
from sgg.structures.errors import PhotoError


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_folder_gives_sorted_ids_below_it_and_counts_strays(tmp_path):
    photos = ["B.JPG", "a/deep/x.png", "a/x.png", "b/x.png", "my 猫.HEIC"]
    strays = [".thumbnails/x.png", "a/._x.png", "notes.txt", "out/x.png.graph.png"]
    touch(tmp_path, *reversed(photos), *strays)
    found = find_photos([tmp_path])
    assert list(found.photos.items()) == [(name, tmp_path / name) for name in photos]
    assert found.strays == [tmp_path / name for name in strays]


@pytest.mark.parametrize(
    ("paths", "ids"),
    [
        (["a/x.png"], ["x.png"]),
        (["a/x.png", "a/y.png"], ["x.png", "y.png"]),
        (["b", "a/x.png"], ["a/x.png", "b/x.png"]),
        (["a", "a/x.png", "./b/../a/"], ["x.png", "y.png"]),
        ([".hidden"], ["x.png"]),
        (["a/download"], ["download"]),
        ([], []),
    ],
)
def test_ids_are_below_the_common_parent(tmp_path, monkeypatch, paths, ids):
    touch(tmp_path, "a/x.png", "a/y.png", "a/download", "b/x.png", ".hidden/x.png")
    monkeypatch.chdir(tmp_path)
    photos = find_photos(paths).photos
    assert list(photos) == ids
    assert all(path.is_absolute() and path.exists() for path in photos.values())


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    touch(tmp_path, "elsewhere/x.png", "photos/y.png")
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/loop").symlink_to(tmp_path / "photos")
    (tmp_path / "photos/broken.jpg").symlink_to(tmp_path / "nothing")
    assert list(find_photos([tmp_path / "photos"]).photos) == [
        "broken.jpg",
        "linked/x.png",
        "y.png",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not Unicode")
def test_a_latin_1_name_gets_an_id_that_can_be_written(tmp_path):
    touch(tmp_path, os.fsdecode(b"caf\xe9.jpg"))
    assert list(find_photos([tmp_path]).photos) == ["caf\\xe9.jpg"]


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(PhotoError, match="fotos: no such file or folder"):
        find_photos([tmp_path / "fotos"])
