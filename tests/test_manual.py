"""The manual's examples run, and what it names exists."""

import ast
import contextlib
import importlib
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import sgg
from sgg.cli import main as cli
from sgg.config.legacy_keys import FIXED, IGNORED
from sgg.config.load import find_config, read_overrides
from sgg.config.schema import DEFAULTS, OPEN_NODES
from sgg.models.detectors.base import FunctionDetector
from tests import manual, tiny
from tests.installing import run
from tests.manual import PAGES, ROOT
from tests.tasks.reid import people
from tests.tracking.clips import save_video
from tools import config_reference

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

QUICK = {
    "SOLVER.MAX_ITER": 2,
    "INPUT.MAX_SIZE_TRAIN": 64,
    "INPUT.MAX_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
}
QUICK_ON_PAGE = {
    "starter.md": {"DATASETS.HOLD_OUT": 0.2},
    "reid.md": {"DTYPE": "float32"},
    "retrieval.md": {
        "RETRIEVAL.TEST_IMAGES": 3,
        "RETRIEVAL.VAL_IMAGES": 3,
        "SOLVER.IMS_PER_BATCH": 2,
    },
}
LONG_SCRIPTS = {"tools/train_open_vocab.py", "examples/run_export.py"}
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
    for name in ("photo.jpg", "photos/0.jpg", "new-photos/0.jpg", "frames/0.jpg"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(folder / "scenes/0.jpg", folder / name)
    with Image.open(folder / "photo.jpg") as photo:
        save_video(folder / "clip.mp4", [photo] * 3)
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
    monkeypatch.setattr("sgg.inference.torch_loading.load_hub_detector", stand_in_detector)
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


def run_quickly(words, quick):
    arguments = sgg_arguments(words)
    if arguments is None:
        is_script = words[0] == "python" and words[1].startswith(("examples/", "tools/"))
        assert is_script or words[0] == "cp", f"Put {words} below a comment like `# Takes minutes`."
        if "tools/train_open_vocab.py" in words:
            words = [*words, *settings(quick, "--set"), *settings(quick, "--set-head")]
        run([sys.executable, *words[1:]] if is_script else words, Path())
        return
    if arguments[0] == "train":
        arguments += settings(quick)
    elif arguments[0] in ("fit", "table"):
        arguments += settings(quick, "--set")
    if "--plugin" in arguments or arguments[0] == "table":  # plug-ins would stay registered
        run([sys.executable, "-m", "sgg", *arguments], Path())
    else:
        assert cli.main(arguments) == 0, words


def settings(values, *flag):
    return [word for key, value in values.items() for word in (*flag, key, str(value))]


def run_command(command, quick=QUICK):
    with mock.patch.dict(os.environ, command.variables):
        run_quickly(command.words, quick)


def save_listings(page):
    for name, text in manual.SAVED.findall(page.read_text(encoding="utf-8")):
        Path(name).write_text(text, encoding="utf-8")


@every_page
def test_the_examples_run(page, readers_folder):
    save_listings(page)
    variables, registering = {}, []
    for language, block in manual.blocks(page, "sh", "bash", "python"):
        if language == "python":
            tree = ast.parse(block)
            public_imports_only(tree)
            if re.search(r"sgg\.(plugins|testing)|from sgg import", block):
                registering.append(block)
            elif variables or block.startswith("import sgg\n"):  # or it continues such a block
                exec(compile(tree, str(page), "exec"), variables)
            continue
        for command in manual.commands_in(block):
            check_without_running(command.words)
            if not command.mark and page.name not in RUN_ELSEWHERE:
                run_command(command)
    if registering:  # what they register would stay in this process
        Path("on_the_page.py").write_text("\n".join(registering), encoding="utf-8")
        run([sys.executable, "on_the_page.py"], Path())


def long_commands(page):
    """Return the commands that need only time, but for `make` and those that measure results."""
    return [
        command
        for command in manual.commands(page)
        if command.mark == "Takes minutes" and page.name != "results.md"
        if sgg_arguments(command.words) or {*command.words} & LONG_SCRIPTS
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(long_commands, PAGES)], ids=lambda page: page.name)
def test_the_examples_that_take_minutes_run_for_two_steps(page, readers_folder):
    save_listings(page)
    for name in ("market1501", "other-people"):
        people.write_market(Path(name))
    shutil.copytree("market1501/bounding_box_train", "my-crops")
    shutil.copytree("scenes", "gqa/images")
    # A format is told by its content, so a graph file can have the name of GQA's.
    sgg.write("gqa/train_sceneGraphs.json", sgg.read("truth.jsonl"), to="graphs")
    captions = (f"{g.id}\ta {' '.join(g.triplets()[0])}\n" for g in sgg.read("graphs.jsonl"))
    Path("captions.tsv").write_text("".join(captions))
    for command in long_commands(page):
        run_command(command, QUICK | QUICK_ON_PAGE.get(page.name, {}))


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


def sections(page):
    """Return the text below each heading, up to the next one, by the heading's anchor."""
    _, *parts = re.split(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    anchors = (re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in sections(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+\.md)", prose(ROOT / "README.md")))
    assert listed == {page.relative_to(ROOT).as_posix() for page in PAGES} - {"README.md"}


def numbers(text):
    """Return each number with its `%`, but none that is part of a name, such as R@50 or x86-64."""
    return set(re.findall(r"(?<![\w@.,-])\d+(?:[.,]\d+)*(?![\w-])%?", text))


def unsupported_numbers(line):
    """Return the numbers of a README line that are not where the line's links lead."""
    sources = []
    for name, anchor in re.findall(r"\]\((docs/[\w-]+\.md)#?([^)]*)\)", line):
        sources.append(sections(ROOT / name)[anchor] if anchor else prose(ROOT / name))
    return numbers(re.sub(r"\]\([^)]*\)", "]", line)) - numbers(" ".join(sources))


def test_each_number_in_the_readme_is_in_the_section_that_its_line_links_to():
    parts = sections(ROOT / "README.md")
    del parts["licence-and-credit"]  # whose numbers are years
    lines = "".join(parts.values()).splitlines()
    assert not {line: wrong for line in lines if (wrong := unsupported_numbers(line))}
    results = [line for line in parts["headline-results"].splitlines() if numbers(line)]
    assert results
    for line in results:
        links = re.findall(r"\]\(([^)]*)\)", line)
        assert len(links) == 1 and links[0].startswith("docs/results.md#"), line
        assert not re.search(r"\b(half|twice|a (third|quarter|\w+th))\b", line), "Use digits."


def test_a_number_from_another_section_or_from_nowhere_is_noticed():
    line = "[R@50](docs/results.md#the-demo) is 0.994, not 0.231 or 99.4%."
    assert unsupported_numbers(line) == {"0.231", "99.4%"}


def test_the_pages_that_the_source_names_exist():
    sources = (*ROOT.glob("sgg/**/*.py"), *ROOT.glob("configs/**/*.yaml"), *ROOT.glob("tools/*.py"))
    text = " ".join(path.read_text(encoding="utf-8") for path in sources)
    for name, anchor in set(re.findall(r"\b((?:docs|datasets)/[\w-]+\.md)#?([\w-]*)", text)):
        assert (ROOT / name).is_file(), name
        assert not anchor or anchor in sections(ROOT / name), anchor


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
