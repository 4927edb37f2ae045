"""The manual's examples run, and what it names exists."""

import ast
import contextlib
import importlib
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import sgg
from sgg.cli import main as cli
from sgg.config.legacy_keys import FIXED, IGNORED
from sgg.config.load import find_config, read_overrides
from sgg.config.schema import DEFAULTS, OPEN_NODES
from sgg.models.detectors.base import FunctionDetector
from tests import manual, tiny
from tests.installing import run
from tests.manual import PAGES, ROOT
from tools import config_reference

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

QUICK = {
    "SOLVER.MAX_ITER": 2,
    "INPUT.MAX_SIZE_TRAIN": 64,
    "INPUT.MAX_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
}
RUN_ELSEWHERE = {"own-data.md"}  # by tests/cli/test_own_data.py


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """All that the examples take the reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    truth = manual.write_scenes(folder / "truth.jsonl", range(10), "scenes")
    records = tiny.records(truth)
    for record in records:
        record["objects"][0]["attributes"] = ["first"]
    tiny.write_records(truth, records)
    for name in ("train", "graphs", "shop", "predictions", "baseline", "ours", "boxes"):
        shutil.copy(truth, folder / f"{name}.jsonl")
    sgg.write(coco := folder / "_annotations.coco.json", sgg.read(truth))
    (folder / "results.json").write_text(json.dumps(json.loads(coco.read_bytes())["annotations"]))
    (folder / "gt.txt").write_text("1,1,5,5,20,40,1\n2,1,7,5,20,40,1\n")
    sgg.write(folder / "tracks.jsonl", sgg.read(folder / "gt.txt"))
    sgg.write(folder / "tracks.txt", sgg.read(folder / "gt.txt"), to="mot")
    for name in ("photo.jpg", "photos/0.jpg", "new-photos/0.jpg"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(folder / "scenes/0.jpg", folder / name)
    data = {"DATASETS.TRAIN": truth, "DATASETS.TEST": truth, "SOLVER.MAX_ITER": 1}
    assert tiny.train(folder / "detector", data, "detector") == 0
    start = {"MODEL.PRETRAINED_DETECTOR_CKPT": folder / "detector"}
    assert tiny.train(folder / "my-model", data, start, "sgdet") == 0
    return folder


@pytest.fixture
def readers_folder(readers_files, tmp_path, monkeypatch):
    folder = shutil.copytree(readers_files, tmp_path / "reader")
    for name in ("configs", "examples", "tests", "tools"):
        (folder / name).symlink_to(ROOT / name)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sgg.inference.predictor.load_hub_detector", stand_in_detector)
    return folder


def stand_in_detector(setup, device, names=(), *_, **__):
    detector = FunctionDetector(
        setup, lambda photo: ([[5, 5, 60, 90], [20, 50, 120, 150]], [*names, "person", "horse"][:2])
    )
    detector.has_fixed_classes = not names
    return detector


def sgg_arguments(words):
    """Return what follows `sgg` in the same command without a launcher, or None for another."""
    for position, word in enumerate(words):
        script = re.fullmatch(r"tools/\w+(train|test)_net\.py", word)
        if script and (ROOT / word).is_file():
            return [script[1], *words[position + 1 :]]
        if word == "sgg" and (position == 0 or words[position - 1] == "-m"):
            return words[position + 1 :]
    return None


def check_without_running(words):
    arguments = sgg_arguments(words)
    if arguments is not None:
        _, arguments = cli.plugin_parser().parse_known_args(arguments)
        args = vars(cli._parse(arguments))
        read_overrides(args.get("settings") or [w for pair in args.get("set", []) for w in pair])
        if args.get("config_file"):
            find_config(args["config_file"])
    elif words[0] == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert set(words[1:]) <= set(targets)
    modules = (f"{w.replace('.', '/')}.py" for w in words if w.startswith("benchmarks."))
    for path in (*modules, *words):
        if re.match(r"(benchmarks|configs|examples|tests|tools)/", path):
            assert (ROOT / path).exists(), path
            if path.startswith("benchmarks/"):
                for flag in (word for word in words if word.startswith("--")):
                    assert f'"{flag}"' in (ROOT / path).read_text(encoding="utf-8"), flag


def run_quickly(words):
    arguments = sgg_arguments(words)
    if words[0] == "cp" or (words[0] == "python" and words[1].startswith("examples/")):
        run([sys.executable, *words[1:]] if words[0] == "python" else words, Path())
        return
    is_quick = arguments is not None and arguments[0] not in ("demo", "fetch", "table")
    assert is_quick, f"Put {words} below a comment such as `# Takes minutes`."
    for key, value in QUICK.items():
        setting = {"train": [key, str(value)], "fit": ["--set", key, str(value)]}
        arguments += setting.get(arguments[0], [])
    if "--plugin" in arguments:  # which would stay registered in this process
        run([sys.executable, "-m", "sgg", *arguments], Path())
    else:
        assert cli.main(arguments) == 0, words


@every_page
def test_the_examples_run(page, readers_folder):
    variables, registering = {}, []
    for language, block in manual.blocks(page, "sh", "bash", "python"):
        if language == "python":
            tree = ast.parse(block)
            public_imports_only(tree)
            if re.search(r"sgg\.(plugins|testing)", block):
                registering.append(block)
            elif block.startswith("import sgg\n"):
                exec(compile(tree, str(page), "exec"), variables)
            continue
        for words, marked in manual.commands_in(block):
            check_without_running(words)
            if not marked and page.name not in RUN_ELSEWHERE:
                run_quickly(words)
    if registering:  # what they register would stay in this process
        Path("on_the_page.py").write_text("\n".join(registering), encoding="utf-8")
        run([sys.executable, "on_the_page.py"], Path())


def public_imports_only(tree):
    public = {*manual.PUBLIC_MODULES}
    for module in manual.PUBLIC_MODULES:
        public |= {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = {start + alias.name for alias in node.names}
            assert {name for name in names if name.startswith("sgg.")} <= public


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_example_files_import_only_what_is_public(path):
    public_imports_only(ast.parse(path.read_bytes()))


def prose(page):
    return manual.FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+\.md)", prose(ROOT / "README.md")))
    assert listed == {page.relative_to(ROOT).as_posix() for page in PAGES} - {"README.md"}


@every_page
def test_config_keys_exist(page):
    """A page may name a key or a section by its ending. `RH.` is the relation head's section."""
    known = [f".{key}." for key in (*DEFAULTS, *OPEN_NODES, *FIXED, *IGNORED)]
    for code in re.findall(r"`([^`]+)`", prose(page)):
        for key in re.findall(r"(?<![\w./-])[A-Z][A-Z\d_]+(?:\.[A-Z][A-Z\d_]+)+(?![\w-])", code):
            name = re.sub(r"^RH\.", "", key)
            assert name == "NAME.OPTION" or any(f".{name}." in each for each in known), key


@pytest.fixture(scope="module")
def flags():
    shown = io.StringIO()
    subcommands = [f"data {name}" for name in ("check", "stats", "convert")]
    for command in ("", *cli.COMMANDS, *subcommands):
        with contextlib.redirect_stdout(shown), pytest.raises(SystemExit):
            cli.main([*command.split(), "--help"])
    paths = (*ROOT.glob("benchmarks/*.py"), *ROOT.glob("tools/*.py"))
    scripts = (path.read_text(encoding="utf-8") for path in paths)
    of_other_programs = "--max-restarts --nproc_per_node --local_rank --inplace"
    return set(re.findall(r"--[\w-]+", " ".join([shown.getvalue(), *scripts, of_other_programs])))


@every_page
def test_flags_exist(page, flags):
    codes = " ".join(re.findall(r"`([^`]+)`", prose(page)))
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", codes)) <= flags


def test_the_config_reference_is_current():
    stored = config_reference.PAGE.read_text(encoding="utf-8")
    assert stored == config_reference.page(), "Run: python tools/config_reference.py"
    assert all(f"`{key.rpartition('.')[2]}`" in stored for key in DEFAULTS)
