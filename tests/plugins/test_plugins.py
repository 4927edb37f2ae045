"""Parts from the user's own files and packages."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sgg
from sgg import plugins, testing
from sgg.cli.main import COMMANDS, main
from sgg.structures import registry as loading
from sgg.structures.errors import CheckpointError, ConfigError
from tests import tiny
from tests.inference.stand_ins import picture
from tests.tiny import HEAD, ROOT

pytestmark = pytest.mark.usefixtures("forgetting_plugins")

HERE = Path(__file__).parent
EXAMPLE_HEAD, LOSS = (
    str(ROOT / "examples" / n) for n in ("product_head.py", "balanced_focal_loss.py")
)
METRIC, FORMAT, DETECTOR = (
    str(HERE / f"{n}.py") for n in ("early_hits", "piped_format", "grid_detector")
)
EXAMPLES = ["--plugin", EXAMPLE_HEAD, "--plugin", LOSS]
OWN = {
    f"{HEAD}.PREDICTOR": "ProductHead",
    f"{HEAD}.OPTIONS.width": 7,
    f"{HEAD}.DEBIAS.METHOD": "focal",
    f"{HEAD}.DEBIAS.OPTIONS.gamma": 0.5,
}


def train(folder, *layers, flags=EXAMPLES):
    return main(["train", *flags, *tiny.words(*layers, {"OUTPUT_DIR": folder})])


@pytest.fixture
def piped(tmp_path):
    path = tmp_path / "graphs.txt"
    path.write_text(
        "#piped\n1|cup:1 2 9 9|table:0 9 40 40|on\n2|man:1 1 9 30|cup:9 9 14 14|holding"
    )
    return str(path)


def test_every_name_of_the_public_module_exists():
    assert all(getattr(plugins, name) is not None for name in plugins.__all__)


def test_the_examples_keep_the_contracts():
    plugins.load_plugin(EXAMPLE_HEAD)
    plugins.load_plugin(LOSS)
    testing.check_head("ProductHead", options={"width": 32})
    testing.check_debias("focal", options={"gamma": 0.5})


def test_the_examples_train_reload_and_are_asked_for_by_name(
    scenes, tmp_path, capsys, forgetting_plugins
):
    assert train(tmp_path, scenes, "predcls", OWN) == 0
    report = capsys.readouterr().out
    assert "Model: ProductHead" in report and "focal (gamma 0.5, balance 0.5) in training" in report
    assert tiny.saved(tmp_path)["model"]["head.classify.weight"].shape[1] == 7
    assert train(tmp_path / "plain", scenes, "predcls", dict([*OWN.items()][:2])) == 0
    weights = (
        tiny.saved(run)["model"]["head.classify.weight"] for run in (tmp_path, tmp_path / "plain")
    )
    assert not next(weights).equal(next(weights))

    forgetting_plugins()
    again = ["test", "--model", str(tmp_path), "--out", str(tmp_path / "again")]
    assert main([*again, "--plugin", EXAMPLE_HEAD]) == 2
    error = capsys.readouterr().err
    assert "'focal' of the plug-in balanced_focal_loss.py" in error and "product_head" not in error
    forgetting_plugins()
    with pytest.raises(CheckpointError, match=r"'ProductHead' of the plug-in product_head\.py and"):
        sgg.load(tmp_path)
    assert main([*again, *EXAMPLES]) == 0
    first, second = (
        next(f.glob("inference/*/metrics.json")) for f in (tmp_path, tmp_path / "again")
    )
    assert first.read_text() == second.read_text()
    graph = next(iter(sgg.read(scenes["DATASETS.TEST"])))
    found = sgg.load(tmp_path).predict(graph.image, boxes=graph.boxes, labels=list(graph.labels))
    assert len(found.triplets()) > 0


@pytest.mark.slow
def test_the_examples_train_under_torchrun_from_the_tools(scenes, tmp_path):
    program = [str(ROOT / "tools/relation_train_net.py"), *EXAMPLES, "--plugin", METRIC]
    command = tiny.command(
        tmp_path, scenes, "sgcls", OWN, launcher=tiny.torchrun(), program=program
    )
    done = subprocess.run(command, env=tiny.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "run.json").read_text())["processes"] == 2
    assert "focal (gamma 0.5" in done.stdout and "\nearly: 0." in done.stdout


@pytest.mark.slow
def test_a_spawned_worker_finds_a_plugins_classes(scenes, tmp_path):
    shutil.copy(LOSS, tmp_path / "my-loss.py")
    (tmp_path / "elsewhere").mkdir()
    (script := tmp_path / "elsewhere/spawning.py").write_text(
        "import multiprocessing, sys\n"
        "from sgg.cli.main import main\n"
        "from sgg.data.loader import load_ahead\n"
        "from sgg.plugins import DEBIAS_METHODS\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn')\n"
        "    assert main(sys.argv[1:]) == 0\n"
        "    print(*load_ahead(DEBIAS_METHODS['focal'].Options, [3.0], workers=1))\n"
    )
    program = [str(script), "train", "--skip-test", "--plugin", str(tmp_path / "my-loss.py")]
    own = {f"{HEAD}.DEBIAS.METHOD": "focal", "DATALOADER.NUM_WORKERS": 1}
    command = tiny.command(tmp_path / "run", scenes, "predcls", own, program=program)
    done = subprocess.run(command, env=tiny.environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "Options(gamma=3.0" in done.stdout, done.stderr


def test_a_detector_takes_its_options(scenes, tmp_path, capsys):
    own = {"MODEL.DETECTOR.NAME": "Grid", "MODEL.DETECTOR.OPTIONS.count": 3}
    assert train(tmp_path, scenes, "sgdet", own, flags=["--plugin", DETECTOR]) == 0
    assert "External detections were used: Grid." in capsys.readouterr().out
    graphs = sgg.read(next(tmp_path.rglob("predictions.jsonl")))
    assert {len(graph.boxes) for graph in graphs} == {3}
    assert tiny.saved(tmp_path)["plugins"] == {"MODEL.DETECTOR.NAME": "grid_detector.py"}


def test_a_metric_is_in_the_test_report_and_its_command_repeats_it(
    scenes, tmp_path, capsys, forgetting_plugins
):
    flags = ["--plugin", METRIC, "--plugin-option", "early.within", "60"]
    frequency = {f"{HEAD}.PREDICTOR": "FrequencyPredictor"}
    assert train(tmp_path, scenes, "predcls", frequency, flags=flags) == 0
    stored = json.loads(next(tmp_path.rglob("metrics.json")).read_text())
    printed = capsys.readouterr()
    assert stored["early"] > 0 and f"early: {stored['early']:.4f}" in printed.out
    forgetting_plugins()
    assert main(printed.err.splitlines()[-1].split()[1:]) == 0
    assert json.loads(capsys.readouterr().out)["early"] == stored["early"]


def test_a_format_and_a_metric_work_with_options_and_without_torch(piped):
    words = ["score", piped, piped, "--protocol", "sgdet", "--plugin", FORMAT, f"--plugin={METRIC}"]
    script = (
        "import sys; from sgg.cli.main import main; main(sys.argv[1:]); "
        "main([*sys.argv[1:], '--plugin-option', 'early.within', '0']); "
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shown = [line.split() for line in done.stdout.splitlines() if line.startswith("early")]
    assert shown == [["early", "100.00"], ["early", "0.00"]]


def test_a_format_is_read_and_written_by_the_data_commands(piped, tmp_path, capsys):
    out, back = str(tmp_path / "out.jsonl"), str(tmp_path / "back.txt")
    assert main(["data", "stats", piped]) == 2
    doubled = ["--plugin-option", "piped.scale", "2"]
    assert main(["--plugin", FORMAT, "data", "convert", piped, out, *doubled]) == 0
    assert tiny.records(out)[0]["objects"][0]["box"] == [2, 4, 18, 18]
    assert main(["data", "convert", out, back, "--to", "piped", "--plugin", FORMAT]) == 0
    assert "cup:2.0 4.0 18.0 18.0" in Path(back).read_text()


def test_a_format_gives_photos_to_predict_on(piped, untrained, tmp_path, capsys):
    source = "from pathlib import Path\n" + Path(FORMAT).read_text()
    with_photo = "id=image_id, image=Path(__file__).with_name('photo.png'),"
    (tmp_path / "mine.py").write_text(source.replace("id=image_id,", with_photo))
    picture().save(tmp_path / "photo.png")
    words = ["predict", piped, "--model", str(untrained), "--plugin", str(tmp_path / "mine.py")]
    assert main(words) == 0
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] == ["1", "2"]


def test_the_demo_takes_a_head_and_a_loss(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sgg.cli.demo.draw_sample_photo", lambda folder: folder)
    short = {"SOLVER.MAX_ITER": 2, "DATASETS.VG_VAL_IMAGES": 1}
    settings = [str(word) for pair in (OWN | short).items() for word in pair]
    assert main(["demo", *EXAMPLES, "--out", str(tmp_path), "--scenes", "4", *settings]) == 0
    printed = capsys.readouterr().out
    assert printed.count("ProductHead") == 2 and "Frequency" in printed and "TDE" not in printed


def test_a_cached_reading_follows_the_formats_options(piped, monkeypatch):
    monkeypatch.setattr("sgg.formats.table_cache.MIN_BYTES", 0)
    plugins.load_plugin(FORMAT)
    for scale in (1, 3):
        plugins.set_options({"piped.scale": scale})
        assert sgg.read(piped).table()[0].boxes[0, 1] == 2 * scale


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_loads_plugins_first(command, capsys):
    assert main([command, "--plugin", "absent.py"]) == 2
    assert "absent.py: there is no such plug-in file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("broken.py", "x = 1\ny = z\n", r"broken\.py, line 2: NameError: name 'z'"),
        ("unparsed.py", "def (", r"SyntaxError.*line 1"),
        ("needy.py", "import not_installed_here", r"line 1: ModuleNotFoundError"),
        ("json.py", "", "another module is named json"),
        ("head.v2.py", "", "a dot in it"),
        (
            "taken.py",
            "from sgg.plugins import *\nMETRICS.register('recall')(Metric)",
            "exists already",
        ),
        ("bare.py", "from sgg.plugins import *\nMETRICS.register(Metric)", "needs a name"),
        ("head.yaml", "", "is not a plug-in"),
    ],
)
def test_a_bad_plugin_is_refused_with_the_cause(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=cause):
        plugins.load_plugin(tmp_path / name)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("erly.within", 1, "Did you mean 'early'"),
        ("early.withn", 1, "Did you mean 'within'"),
        ("early.within", "soon", "Expected `int`"),
    ],
)
def test_a_bad_option_is_refused(key, value, cause):
    plugins.load_plugin(METRIC)
    with pytest.raises(ConfigError, match=cause):
        plugins.set_options({key: value})


def test_a_module_is_loaded_by_name_and_only_once(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").touch()
    shutil.copy(METRIC, tmp_path / "mine/metric.py")
    with pytest.raises(ConfigError, match=r"no plug-in mine\.metric"):
        plugins.load_plugin("mine.metric")
    plugins.load_plugin(tmp_path / "mine")
    plugins.load_plugin("mine.metric")
    plugins.load_plugin("mine.metric")
    assert list(plugins.METRICS.plugged_in()) == ["early"]


def test_installed_packages_load_by_themselves_and_models_only_when_needed(tmp_path, monkeypatch):
    for source in (METRIC, EXAMPLE_HEAD):
        shutil.copy(source, tmp_path)
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[sgg.plugins]\nmine = early_hits\nmodels = product_head"
    )
    script = "import sys, sgg.plugins as p; p.METRICS['early']; assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True
    )
    sys.path.append(str(tmp_path))
    monkeypatch.setattr(loading, "_installed_loaded", set())
    assert "ProductHead" in plugins.HEADS


def test_a_metric_may_not_replace_a_built_in_one(piped):
    plugins.load_plugin(METRIC)
    plugins.load_plugin(FORMAT)
    plugins.METRICS["early"].compute = lambda self: {"R@50": 1.0}
    with pytest.raises(ConfigError, match="'early' gives 'R@50'"):
        sgg.score(piped, piped, "predcls")


@pytest.mark.parametrize(
    ("method", "fault", "promise"),
    [
        ("merge", lambda self, other: None, "however the images are split"),
        ("compute", lambda self: {"early": self.found / 2} if self.true else {}, "from 0 to 1"),
        ("compute", lambda self: {"early": 0.5}, "before it has seen an image"),
    ],
)
def test_the_check_of_a_metric_can_fail(method, fault, promise):
    plugins.load_plugin(METRIC)
    testing.check_metric("early")
    setattr(plugins.METRICS["early"], method, fault)
    with pytest.raises(AssertionError, match=promise):
        testing.check_metric("early")


@pytest.mark.parametrize(
    ("changes", "promise"),
    [
        ({"recognises": lambda self, source: True, "priority": 99}, "not take a graph file"),
        ({"recognises": lambda self, source: source.head[0] == "#"}, "not fail on a file"),
        (
            {"write": lambda self, path, *_: sgg.write(path, [sgg.SceneGraph.empty("1")])},
            "read back",
        ),
    ],
)
def test_the_check_of_a_format_can_fail(changes, promise, piped):
    plugins.load_plugin(FORMAT)
    testing.check_format("piped", piped)
    for name, value in changes.items():
        setattr(plugins.FORMATS["piped"], name, value)
    with pytest.raises(AssertionError, match=promise):
        testing.check_format("piped", piped)
