"""Every download here is from a server that the test starts on loopback."""

import hashlib
import random
import socket
from types import SimpleNamespace

import pytest

from sgg.io import download as downloading
from sgg.io.download import download
from sgg.structures.errors import DataError

CONTENT = random.Random(0).randbytes(3_000_001)
BUSY = {"status": 503}


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(downloading, "time", SimpleNamespace(sleep=slept.append))
    return slept


@pytest.fixture
def fetch(file_server, tmp_path):
    file_server.files["w.pth"] = CONTENT

    def content(**options):
        path = download(f"{file_server.url}/w.pth", destination=tmp_path / "w.pth", **options)
        assert list(tmp_path.iterdir()) == [path]
        return path.read_bytes()

    return content


@pytest.mark.parametrize("tags", [True, False])
def test_a_busy_server_and_broken_connections_cost_no_byte_twice(tags, fetch, file_server, pauses):
    file_server.tags = tags
    file_server.mishaps = [BUSY, {"hang_up": True}, {"drop_after": 1_234_567}]
    file_server.mishaps += [BUSY | {"retry_after": "7"}, *[{"drop_after": 11}] * 6]
    assert fetch(known_hash=hashlib.sha256(CONTENT).hexdigest()) == fetch() == CONTENT
    assert (file_server.sent, len(file_server.asked)) == (len(CONTENT), 11)
    assert pauses == [1, 2, 1, 7, *[1] * 6]


def give_up(fetch, file_server):
    file_server.mishaps = [{"drop_after": 1000}, *[BUSY] * 5]
    with pytest.raises(DataError, match=r"503.*1,000 bytes are kept.*resume.*put it at .*w\.pth"):
        fetch()


def test_a_later_run_resumes(fetch, file_server, tmp_path):
    give_up(fetch, file_server)
    assert not (tmp_path / "w.pth").exists()
    assert (fetch(), file_server.sent) == (CONTENT, len(CONTENT))


def test_a_run_that_was_stopped_while_it_verified_asks_for_nothing_more(fetch, file_server):
    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(verify=stop)
    assert (fetch(), len(file_server.asked)) == (CONTENT, 1)


@pytest.mark.parametrize(
    ("tags", "new"), [(True, CONTENT[::-1]), (False, CONTENT[5:])], ids=["tag", "size"]
)
def test_two_versions_of_a_file_are_never_spliced(tags, new, fetch, file_server):
    file_server.tags = tags
    give_up(fetch, file_server)
    file_server.files["w.pth"] = new
    assert fetch() == new


def test_a_server_that_cannot_resume_starts_again_a_few_times(fetch, file_server, caplog):
    file_server.resumes, file_server.mishaps = False, [{"drop_after": 1000}] * 7
    with pytest.raises(DataError, match="the connection broke off"):
        fetch()
    assert fetch() == CONTENT and "cannot resume" in caplog.text


def test_a_missing_file_or_server_is_told_at_once(file_server, pauses):
    with pytest.raises(DataError, match=r"404 Not Found\)\. Nothing was kept"):
        download(f"{file_server.url}/none.pth")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(DataError, match=r"refused.*\)\. Nothing was kept"):
            download(f"http://127.0.0.1:{deaf.getsockname()[1]}/w.pth")
    assert not pauses


def test_hf_endpoint_stands_for_the_hub(file_server, monkeypatch):
    # So that a fault here reaches no other host, the hub is a folder of this server too.
    assert downloading._HUB == "https://huggingface.co"
    monkeypatch.setattr(downloading, "_HUB", f"{file_server.url}/hub")
    monkeypatch.setenv("HF_ENDPOINT", f"{file_server.url}/mirror/")
    file_server.files["mirror/datasets/a.h5"] = b"boxes"
    assert download(f"{file_server.url}/hub/datasets/a.h5").read_bytes() == b"boxes"
