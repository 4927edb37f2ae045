import os
import subprocess
import sys

import pytest

from sgg.io.atomic import atomic_path, remove, write_text
from sgg.io.guard import guarded_command, reading_outputs
from sgg.io.text import read_text
from sgg.structures.errors import OutputError


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_only_what_sgg_did_not_write_is_kept(tmp_path, caplog):
    path = tmp_path / "table.md"
    for text in ("first", "second"):
        write_text(path, text)
    for edit in ("my edit", "my other edit"):
        path.write_text(edit)
        write_text(path, "third")
    path.write_text("the same")
    write_text(path, "the same")
    kept = {"table.md.bak": "my edit", "table.md.bak2": "my other edit"}
    assert texts(tmp_path) == kept | {"table.md": "the same"}
    assert f"kept as {path}.bak2" in caplog.text
    remove(path)
    assert texts(tmp_path) == kept


def test_an_input_is_known_under_any_name_until_the_command_ends(tmp_path):
    write_text(path := tmp_path / "a", "mine")
    os.link(path, tmp_path / "b")
    with guarded_command():
        with reading_outputs():
            read_text(path)
        with pytest.raises(OutputError, match="part of the input"), atomic_path(path) as partial:
            partial.write_text(read_text(tmp_path / "b").upper())
    assert texts(tmp_path) == {"a": "mine", "b": "mine"}
    write_text(path, "new")
    assert path.read_text() == "new"


def test_a_link_is_written_through_and_permissions_stay(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    link.symlink_to(target)
    write_text(link, "first")
    target.chmod(0o600)
    write_text(link, "second")
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert texts(tmp_path) == {"target": "second", "link": "second"}


def test_without_a_cache_a_process_still_knows_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SGG_CACHE_DIR", os.devnull)
    for text in ("first", "second"):
        write_text(tmp_path / ("n" * 250), text)
    assert texts(tmp_path) == {"n" * 250: "second"}


def test_the_next_write_removes_the_partial_files_of_dead_processes(tmp_path):
    killed = (
        "import os, pathlib, sys; from sgg.io.atomic import partial_path\n"
        "partial_path(pathlib.Path(sys.argv[1])).write_text('half'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / "a"], check=True)
    assert len(texts(tmp_path)) == 1
    others = [f".b.{os.getppid()}.partial", ".c.999999999-0123abcd.partial", ".notes.partial"]
    for name in (*others, old := ".d.999999999-0123abcd.partial"):
        (tmp_path / name).touch()
    os.utime(tmp_path / old, (0, 0))
    write_text(tmp_path / "e", "")
    assert {*texts(tmp_path)} == {*others, "e"}
