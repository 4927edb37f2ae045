"""Every way to install gives a working `sgg` outside the checkout."""

import ast
import json
import os
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest
import yaml
from matplotlib import cbook
from PIL import Image

from sgg.native import sources
from tests import manual, tiny
from tests.installing import NO_COMPILER, NO_NVCC, ROOT, Installed, build, copy_checkout, run
from tests.tracking.clips import save_video

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.fixture
def checkout(tmp_path):
    """Under a path that a shell and ninja must both quote."""
    return copy_checkout(tmp_path / "a checkout")


def files_below(folder):
    paths = (path for path in (ROOT / folder).rglob("*") if path.is_file())
    return {p.relative_to(ROOT).as_posix() for p in paths if p.suffix not in (".pyc", ".so")}


def train_and_predict(installed, folder):
    """With a shipped config that is named alone. Returns what each command said."""
    data = {"DATASETS.TRAIN": manual.write_scenes(folder / "scenes.jsonl", range(2))}
    nothing_else = {"DATASETS.VAL": "", "DATASETS.TEST": "", "OUTPUT_DIR": "run"}
    _, _, *settings = tiny.words("sgcls", data, nothing_else, {"SOLVER.MAX_ITER": 1})
    train = ["train", "--config-file", "configs/scenes_small.yaml", *settings]
    trained = installed.run("sgg", *train, cwd=folder)
    predict = ["predict", "--model", "run", "--boxes", "scenes.jsonl", "--draw", "pictures"]
    predicted = installed.run("sgg", *predict, cwd=folder)
    assert [bool(json.loads(line)["relations"]) for line in predicted.stdout.splitlines()] == [1, 1]
    assert (folder / "pictures/index.html").is_file()
    return trained.stderr, predicted.stderr


def test_a_wheel_holds_every_file_of_the_package_and_every_config(wheel_without_kernels):
    wheel, said = wheel_without_kernels
    assert "the cpu kernels were not built" in said
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("sgg/")}
    assert shipped == files_below("sgg") | {f"sgg/{name}" for name in files_below("configs")}
    assert "sgg/py.typed" in shipped


def test_without_a_compiler_it_works_says_so_once_and_env_has_the_cure(installed, tmp_path):
    for said in train_and_predict(installed, tmp_path):
        assert said.count("To get the kernels") == 1, said
    shown = installed.run("sgg", "env", cwd=tmp_path).stdout
    assert re.search(rf"^sgg .* in {re.escape(str(installed.folder))}", shown, re.MULTILINE)
    assert re.search(r"CPU kernels +not loaded.*C\+\+17 compiler.*pip install", shown)


def test_help_imports_nothing_heavy(installed, tmp_path):
    done = installed.run("sgg", "--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE))
    assert "predict" in done.stdout and "sgg.cli.main" in imported
    assert not imported & {"torch", "numpy", "matplotlib"}


def test_a_wheel_takes_nothing_from_an_earlier_build(checkout):
    gone = [checkout / "sgg/gone.py", checkout / "configs/gone.yaml"]
    for path in (*gone, checkout / "sgg/native" / sources.library_name("cpu")):
        path.touch()
    build("wheel", checkout, **NO_COMPILER)
    for path in gone:
        path.unlink()
    names = zipfile.ZipFile(build("wheel", checkout, **NO_COMPILER)[0]).namelist()
    assert not [name for name in names if "gone" in name or name.endswith(".so")]


def test_the_sdist_holds_every_source(checkout):
    with tarfile.open(build("sdist", checkout)[0]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert set().union(*map(files_below, ("configs", "csrc", "examples", "sgg", "tools"))) <= names


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_each_route_brings_the_kernels(route, checkout, tmp_path):
    if route == "git":
        commit = ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"]
        for words in (["init"], ["add", "."], commit):
            run(["git", *words], checkout)
        requirement = f"git+{checkout.as_uri()}"
    else:
        requirement, _ = build(route, checkout)
        assert route == "sdist" or "-py3-none-" in requirement.name
    installed = Installed.of(requirement, tmp_path / "environment", **NO_NVCC)
    shutil.rmtree(checkout)
    shown = installed.run("sgg", "env", cwd=tmp_path).stdout
    assert re.search("CPU kernels +native", shown) and str(installed.folder) in shown
    has_cuda = route == "wheel" and sources.find_nvcc() is not None
    assert bool(re.search("CUDA kernels +native", shown)) == has_cuda
    assert "To get the kernels" not in "".join(train_and_predict(installed, tmp_path))
    shutil.copy(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), tmp_path / "photo.jpg")
    with Image.open(tmp_path / "photo.jpg") as photo:
        save_video(tmp_path / "clip.mp4", [photo] * 3)
    for name, count in (("photo.jpg", 1), ("clip.mp4", 3)):
        lines = installed.run("sgg", "predict", name, cwd=tmp_path).stdout.splitlines()
        assert [json.loads(line)["relations"][0]["predicate"] for line in lines] == [
            "wearing"
        ] * count


@pytest.mark.slow
def test_with_no_compiler_the_readmes_first_command_finds_a_real_relation(installed, tmp_path):
    shutil.copy(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), tmp_path / "photo.jpg")
    first = next(c for c in manual.commands(ROOT / "README.md") if c.words[0] == "sgg")
    graph = json.loads(installed.run(*first.words, cwd=tmp_path).stdout)
    assert graph["relations"][0]["predicate"] == "wearing"
    assert (tmp_path / "pictures/photo.jpg.graph.png").is_file()


def test_make_installs_again_only_when_that_is_due(checkout, tmp_path):
    """A script plays Python: it makes `.venv`, and as its pip it builds a library."""
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\nif [ "$2" = venv ]; then mkdir -p .venv/bin; cp "$0" .venv/bin/python\n'
        "else echo built > sgg/native/libsgg.cpu.so; fi\n"
    )
    python.chmod(0o755)

    def installs(folder=checkout):
        return "pip install" in run(["make", f"PYTHON={python}"], folder, MAKEFLAGS="").stdout

    assert installs()
    os.utime(checkout / "setup.py")
    assert not installs()
    (checkout / "csrc/box.h").write_text("changed")
    os.utime(checkout / "csrc/box.h", (0, 0))
    assert installs()
    for deleted in ("csrc/cpu/nms.cpp", "sgg/native/libsgg.cpu.so"):
        (checkout / deleted).unlink()
        assert installs() and not installs()
    assert installs(checkout.rename(tmp_path / "moved"))


def test_all_that_the_package_imports_is_a_dependency_or_an_extra_of_users():
    extras = PROJECT["optional-dependencies"] | {"dev": []}
    declared = {
        re.match(r"[\w-]+", requirement)[0].replace("_", "-")
        for group in (PROJECT["dependencies"], *extras.values())
        for requirement in group
    }
    imported = set()
    for path in (ROOT / "sgg").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"sgg"}:
        assert {name.lower().replace("_", "-") for name in providers[module]} & declared, module


def test_the_citation_has_the_version_of_the_package():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == PROJECT["version"]
