"""A message names the real cause and a cure that exists, and no failure ends in a traceback."""

import ast
import contextlib
import io
import lzma
import os
import re
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.cli.hints import reword
from sgg.cli.main import COMMANDS, main
from sgg.config.legacy_keys import FIXED, IGNORED
from sgg.config.schema import DEFAULTS, OPEN_NODES
from sgg.io.hub import hub_errors
from sgg.structures.errors import CheckpointError, DataError, PhotoError
from tests import manual, tiny
from tests.formats import samples
from tests.tiny import ROOT

JOBS = ("data check", "data stats", "data convert")
TRAINING = ("train", "fit", "table")
CONFIGURED = (*TRAINING, "test")
READING = (*JOBS, "draw", "search", "score", "compare", "predict", "track", *CONFIGURED)
# The commands that can show a module's messages. The first prefix that fits counts.
SHOWN_BY = {
    "checkpoints/load_model": ("predict", "test", "table"),
    "cli/config_options": ("train", "test"),
    "cli/options": ("score", "compare"),
    "cli/scoring_options": ("score", "compare"),
    "cli/video_options": ("predict", "track"),
    "data/tools/fetching": ("fetch",),
    "data/tools/": ("data convert",),
    "evaluation/tracking/": ("score",),
    "evaluation/": ("score", "compare"),
    "experiments/": ("table",),
    "export/": ("export",),
    "inference/": ("predict",),
    "io/download": ("fetch", "predict", *CONFIGURED),
    "models/detectors/hub": ("predict",),
    "query/": ("search",),
    "tasks/scene_graph/fit": ("fit",),
    "tracking/": ("track",),
    "visualize/report": ("score",),
    "": READING,
}
# These spell the command lines of other programs, or of a whole command that is run in its test.
NOT_MESSAGES = {"_commit", "write_rescoring_files", "plugin_arguments"}
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w{-])")
KEY = re.compile(r"(?<![\w./{-])[A-Z][A-Z\d_]+(?:\.[A-Z][A-Z\d_]+)+(?![\w{-])")


@cache
def flags_of(command):
    with contextlib.redirect_stdout(shown := io.StringIO()), pytest.raises(SystemExit) as ended:
        main([*command.split(), "--help"])
    assert ended.value.code == 0, f"There is no command `sgg {command}`."
    options = re.findall(r"^  (-.*?)(?:  |$)", shown.getvalue(), re.MULTILINE)
    return {"--plugin", "--plugin-option", *FLAG.findall(" ".join(options))}


def texts_in(node):
    """Yield the strings of some code, with {} for each field, but no docstrings."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.FunctionDef(name=name) if name in NOT_MESSAGES:
            pass
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from texts_in(child)


@cache
def messages():
    return [
        (path.relative_to(ROOT / "sgg").with_suffix("").as_posix(), text)
        for path in sorted((ROOT / "sgg").rglob("*.py"))
        for text in texts_in(ast.parse(path.read_bytes()))
        if " " in text
    ]


def test_each_flag_that_a_message_names_exists_where_it_is_shown():
    absent, checked = set(), 0
    for module, text in messages():
        own = module.removeprefix("cli/")
        commands = next(shown for prefix, shown in SHOWN_BY.items() if module.startswith(prefix))
        for command in (own,) if own in COMMANDS else commands:
            said = re.sub(r"`(?!--)[^`]*`|sgg \w+ .*|in Docker.*", "", reword(text, command))
            known = set().union(*map(flags_of, JOBS if command == "data" else [command]))
            checked += len(named := set(FLAG.findall(said)))
            absent |= {(module, flag, command) for flag in named - known}
    assert not absent and checked > 100


def test_each_command_that_a_message_names_exists_with_its_flags():
    lines = [
        line
        for _, text in messages()
        for line in re.findall(r"(?:`|: )sgg ((?:data )?[a-z]+)([^`]*)", text)
    ]
    assert len(lines) > 10
    for command, rest in lines:
        assert set(FLAG.findall(rest)) <= flags_of(command), (command, rest)


def test_each_key_that_a_message_names_exists():
    known = [f".{key}." for key in (*DEFAULTS, *OPEN_NODES, *FIXED, *IGNORED)]
    named = {key for _, text in messages() for key in KEY.findall(text)} - {"NAME.OPTION"}
    assert len(named) > 30
    assert not {key for key in named if not any(f".{key}." in each for each in known)}


def test_a_hint_is_worded_for_the_command(tmp_path, capsys):
    data = manual.write_scenes(tmp_path / "data.jsonl", range(2))
    assert main(["fit", str(data), "--hold-out", "0", "--out", str(data / "run")]) == 2
    assert "Choose another --out." in capsys.readouterr().err


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "text")
    return content.getvalue()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER, "Git LFS pointer"),
        (zipped("[Content_Types].xml"), "Excel workbook .* as CSV"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel workbook"),
        (zipped("graphs.jsonl"), "zip archive. Unpack"),
        (lzma.compress(b"{}"), "an archive. Unpack"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"%PDF-1.7\n\xe2\xe3", "a PDF"),
        (b'{"scenes": [], "version": 2}', "JSON with the keys 'scenes', 'version'"),
        (b"head,tail\ncup,desk\n", "name its columns"),
        ("id\n".encode("utf-16-le"), "--encoding utf-16-le"),
        (b"# by me\n[]", "Remove the lines above the JSON"),
        (b"shopping list", "begins with 'shopping list'. Name a file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_file_is_called_what_it_is(content, cause, tmp_path):
    (tmp_path / "file.h5").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        list(sgg.read(tmp_path / "file.h5"))


def test_a_pointer_is_known_in_place_of_any_file(tmp_path, untrained):
    annotations = samples.user_vg150(tmp_path)
    (pointer := tmp_path / "image_data.json").write_bytes(POINTER)
    with pytest.raises(DataError, match="Git LFS"):
        list(sgg.read(annotations))
    with pytest.raises(CheckpointError, match="Git LFS"):
        sgg.load(pointer)
    with pytest.raises(PhotoError, match="Git LFS"):
        sgg.load(untrained).predict(pointer)


def test_a_name_of_the_users_own_catalog(tmp_path, capsys):
    assert tiny.train(tmp_path, {"DATASETS.TRAIN": "VG_site_train"}) == 2
    assert "paths_catalog.py is not read: give the annotations' path" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["upload_causal_motif_sgdet", "pretrained_faster_rcnn/a.pth"])
def test_a_missing_published_checkpoint_says_where_to_get_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=r"README of .*KaihuaTang"):
        sgg.load(f"checkpoints/{name}")


def test_a_gated_model_keeps_the_hubs_own_words():
    refusal = OSError("401 Client Error.\n\nAccess is restricted. Please log in.")
    refusal.response = SimpleNamespace(status_code=401)
    expected = r"Please log in\.\).* gated .*`hf auth login`"
    with pytest.raises(CheckpointError, match=expected), hub_errors("lab/model"):
        raise OSError(f"You are trying to access a gated repo.\n{refusal}") from refusal


def test_a_files_bytes_are_told_how_to_decode(untrained):
    Image.new("RGB", (64, 48)).save(file := io.BytesIO(), "JPEG")
    model, content = sgg.load(untrained), file.getvalue()
    with pytest.raises(PhotoError, match=r"Image\.open\(io\.BytesIO"):
        model.predict(content)
    assert model.predict(Image.open(io.BytesIO(content))).width == 64


@pytest.mark.parametrize(
    "line",
    [
        "data check BAD",
        "data check data.jsonl --images BAD",
        "score data.jsonl data.jsonl --protocol sgdet --vocabulary BAD",
        "predict BAD",
        "predict photos --model BAD",
        "train --config-file BAD",
        "table BAD",
    ],
)
def test_an_unusable_path_is_explained(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    manual.write_scenes(tmp_path / "data.jsonl", range(1))
    Path("loop").symlink_to("loop")
    Path("dead").symlink_to("gone")
    for path, cause in {
        "loop": "leads back to itself",
        "dead": "is a link to gone",
        "n" * 300: "shorter name",
        "a\0b": "NUL",
    }.items():
        assert main([path if word == "BAD" else word for word in line.split()]) == 2
        assert cause in capsys.readouterr().err


def test_an_unreadable_folder_is_explained(tmp_path, monkeypatch):
    def refuse(path):  # permissions do not bind the superuser, who may run the tests
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(os, "scandir", refuse)
    with pytest.raises(DataError, match=r"Permission denied\. Change the permissions"):
        sgg.read(tmp_path)


@pytest.mark.parametrize("name", ["a\0b", "n" * 300], ids=["NUL", "long"])
def test_an_id_that_no_file_can_have(name, untrained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (record,) = tiny.records(manual.write_scenes(tmp_path / "data.jsonl", range(1)))
    tiny.write_records("data.jsonl", [record | {"id": name}])
    assert main(["data", "convert", "data.jsonl", "vg", "--to", "vg150"]) == 2
    assert repr(name[:60]) in capsys.readouterr().err
    predict = ["predict", "data.jsonl", "--model", str(untrained), "--out", "graphs.jsonl"]
    assert main([*predict, "--features", "f.h5"]) == (2 if "\0" in name else 0)
    tiny.write_records("data.jsonl", [record | {"id": name, "image": name}])
    assert main(["data", "check", "data.jsonl"]) == 1
    assert main(["data", "convert", "data.jsonl", "copy.jsonl"]) == 0
    assert main(["draw", "data.jsonl", "--out", "drawn"]) == 1
    assert [main([*predict, "--overwrite"]), main(predict)] == [1, 1]


def test_damaged_exif_does_not_stop_a_conversion(tmp_path):
    data = manual.write_scenes(tmp_path / "data.jsonl", range(1))
    photo = tmp_path / "photos/0.jpg"
    Image.fromarray(np.array(Image.open(photo))).save(photo, exif=b"Exif\0\0damage!", dpi=(72, 72))
    assert main(["data", "convert", str(data), str(tmp_path / "vg"), "--to", "vg150"]) == 0
    assert (tmp_path / "vg/VG_100K/0.jpg").read_bytes() == photo.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("fault", ["closed", "full"])
def test_the_report_outlives_standard_output(fault, tmp_path):
    data, report = manual.write_scenes(tmp_path / "data.jsonl", range(1)), tmp_path / "report.html"
    reader, writer = os.pipe()
    os.close(reader)
    words = ["-m", "sgg", "score", data, data, "--protocol", "sgdet", "--report", report]
    with open(writer if fault == "closed" else "/dev/full", "wb") as out:  # noqa: PTH123
        ended = subprocess.run(
            [sys.executable, *words], stdout=out, stderr=subprocess.PIPE, env=tiny.environment()
        )
    said = ended.stderr.decode()
    assert report.is_file() and "Traceback" not in said and "Exception" not in said
    assert (ended.returncode, "Free some space" in said) == (
        (1, False) if fault == "closed" else (2, True)
    )
