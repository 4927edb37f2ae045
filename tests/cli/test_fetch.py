"""Every download here is from a server that the test starts on loopback."""

import hashlib
import io
import zipfile
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from sgg.cli.main import main
from sgg.data.tools import fetching
from sgg.io import hub
from tests.formats import samples

H5, DICTS, INDEX = "VG-SGG-with-attri.h5", "VG-SGG-dicts-with-attri.json", "image_data.json"


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, b"pixels")
    return content.getvalue()


@pytest.fixture
def vg(file_server, tmp_path, monkeypatch):
    """Serves small files in place of Visual Genome's. Returns the folder that they go to."""
    made = samples.user_vg150(tmp_path / "made")
    file_server.files |= {
        H5: made.read_bytes(),
        DICTS: made.with_name("VG-SGG-dicts.json").read_bytes(),
        INDEX: made.with_name(INDEX).read_bytes(),
        "zeroshot_triplet.pytorch": b"[[1, 2, 3]]",
        "images.zip": zipped("VG_100K/7.jpg"),
        "images2.zip": zipped("../../9.jpg", "notes.txt"),
    }
    for group in ("ANNOTATIONS", "PHOTOS"):
        local = (
            replace(
                r,
                base=file_server.url,
                sha256=r.sha256 and hashlib.sha256(file_server.files[r.name]).hexdigest(),
            )
            for r in getattr(fetching, group)
        )
        monkeypatch.setattr(fetching, group, tuple(local))
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data/vg"


def kept(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in files}


def test_fetched_files_are_ready_to_use_and_fetched_once(vg, file_server):
    assert main(["fetch", "vg150"]) == main(["fetch", "vg150"]) == 0
    assert sorted(file_server.asked) == sorted(file_server.files)
    photos = {"VG_100K/7.jpg", "VG_100K_2/9.jpg"}
    assert kept(vg) == {H5, DICTS, INDEX, "zeroshot_triplet.pytorch", *photos}
    (vg / "usual").touch()
    assert (vg / H5).stat().st_mode == (vg / "usual").stat().st_mode
    assert main(["data", "stats", "VG_stanford_filtered_with_attribute_test"]) == 0


def test_only_the_photos_and_their_list_lack_a_checksum():
    assert [r.name for r in fetching.ANNOTATIONS if not r.sha256] == [INDEX]


def test_a_mirror_and_no_photos(vg, file_server):
    file_server.files = {f"mirror/{name}": content for name, content in file_server.files.items()}
    assert main(["fetch", "vg150", "--mirror", f"{file_server.url}/mirror/", "--no-photos"]) == 0
    assert len(kept(vg)) == len(file_server.asked) == 4


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        (INDEX, lambda _: None, "404"),
        (INDEX, lambda _: b"\n<!DOCTYPE html><p>Sign in", "a web page"),
        (INDEX, lambda _: b'{"error": "quota"}', "another kind of file"),
        (H5, lambda whole: whole[: len(whole) // 2], "cut short"),
        (DICTS, lambda whole: whole + b" ", "SHA256"),
        ("images.zip", lambda whole: whole[:-30], "cut short"),
        ("images.zip", lambda whole: whole.replace(b"pixels", b"pixelz"), "damaged"),
    ],
)
def test_a_bad_download_is_not_kept_and_a_copy_by_hand_is(
    name, spoil, cause, vg, file_server, capsys
):
    copy = vg.parent.with_name(name)
    copy.write_bytes(file_server.files[name])
    file_server.files[name] = spoil(file_server.files[name])
    assert main(["fetch", "vg150"]) == 1
    said = capsys.readouterr().err
    assert name in said and cause in said and "--from PATH" in said
    assert len(kept(vg)) == 5 and name not in kept(vg)
    file_server.asked.clear()
    assert main(["fetch", "vg150", "--from", str(copy)]) == 0
    assert (len(kept(vg)), file_server.asked, copy.exists()) == (6, [], True)


def test_a_copy_by_hand_is_verified(vg, file_server, tmp_path, capsys):
    copy = tmp_path / H5
    copy.write_bytes(file_server.files[H5][:999])
    assert main(["fetch", "vg150", "--from", str(tmp_path)]) == 2
    assert not kept(vg)
    for content, verdict in ((b"", "its checksum matches"), (b"\0", "is not the copy whose")):
        copy.write_bytes(file_server.files[H5] + content)
        assert main(["fetch", "vg150", "--from", str(tmp_path)]) == 0
        assert verdict in capsys.readouterr().out


@pytest.fixture
def other_cache(tmp_path):
    """Another machine's hub cache, which holds the starter's models."""
    for repo in (hub.STARTER_DETECTOR, hub.STARTER_TEXT_MODEL):
        folder = tmp_path / "other" / f"models--{repo.replace('/', '--')}"
        (folder / "snapshots" / ("a" * 40)).mkdir(parents=True)
        weights = folder / "snapshots" / ("a" * 40) / "model.safetensors"
        safetensors.numpy.save_file({"w": np.zeros(99)}, weights)
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text("a" * 40)
    return tmp_path / "other"


def test_the_starter_is_fetched_without_pickles(other_cache, monkeypatch):
    asked = {}

    def snapshot_download(repo, allow_patterns, **_):
        asked[repo] = allow_patterns
        return next(other_cache.glob("*/snapshots/*"))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert main(["fetch", "starter"]) == 0
    assert list(asked) == ["facebook/detr-resnet-50", "sentence-transformers/all-MiniLM-L6-v2"]
    assert asked[hub.STARTER_DETECTOR] == ["model.safetensors", "*.json", "vocab.txt"]


def test_open_vocab_is_fetched_with_its_tokenizer_and_the_verifier(other_cache, monkeypatch):
    asked = {}

    def snapshot_download(repo, allow_patterns, **_):
        asked[repo] = allow_patterns
        return next(other_cache.glob("*/snapshots/*"))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert main(["fetch", "open-vocab"]) == 0
    assert list(asked) == [hub.OPEN_VOCAB_DETECTOR, hub.STARTER_TEXT_MODEL]
    assert "merges.txt" in asked[hub.OPEN_VOCAB_DETECTOR]
    assert main(["fetch", "open-vocab", "--verify"]) == 0 and hub.VERIFIER in asked


def test_the_starter_is_taken_from_another_machines_cache(other_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    weights = min(other_cache.rglob("model.safetensors"))
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-8])
    assert main(["fetch", "starter", "--from", str(other_cache)]) == 2
    assert not (tmp_path / "hub").exists()
    weights.write_bytes(whole)
    assert main(["fetch", "starter", "--from", str(other_cache)]) == 0
    assert kept(tmp_path / "hub") == kept(other_cache)


def test_a_model_copied_without_the_blobs_that_it_shares_is_explained(other_cache, capsys):
    weights = min(other_cache.rglob("model.safetensors"))
    weights.unlink()
    weights.symlink_to("../../../blobs/ab/cdef")
    assert main(["fetch", "starter", "--from", str(other_cache)]) == 2
    said = capsys.readouterr().err
    assert "was not copied with it" in said and "the whole hub cache" in said
