"""`sgg table`, as its users run it."""

import csv
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch
import yaml
from PIL import Image

from sgg.cli.main import main
from sgg.config.load import find_config, make_config, read_config_file, read_overrides
from sgg.config.schema import DEFAULTS
from sgg.experiments import runner
from sgg.experiments.run_ids import changed_code, record_code
from sgg.experiments.spec import read_experiment
from sgg.tasks.scene_graph import task
from tests import tiny
from tests.reference.recorded import CASES, CONFIG
from tests.tiny import HEAD, ROOT

CAUSAL = {"name": "Causal", "head": "CausalAnalysisPredictor"}
FREQUENCY = {"name": "Frequency", "head": "FrequencyPredictor"}
ADJUSTED = {"name": "adjusted", "method": "logit_adjustment", "options": {"tau": 2.0}}
QUICK = json.loads(json.dumps(tiny.TINY)) | {"SOLVER.MAX_ITER": 2, "SOLVER.TO_VAL": False}


def write(folder, scenes=None, **keys):
    experiment = {"config": "scenes_small.yaml", "settings": QUICK, "heads": [FREQUENCY]}
    if scenes:
        experiment["data"] = {s: str(scenes[f"DATASETS.{s.upper()}"]) for s in ("train", "test")}
    (folder / "experiment.yaml").write_text(yaml.safe_dump(experiment | keys), encoding="utf-8")
    return ["table", str(folder / "experiment.yaml"), "--out", str(folder / "out")]


def table(folder, name="table"):
    with (folder / "out" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def by_model(folder):
    return {row["model"]: row for row in table(folder)}


def metrics(folder, run):
    return json.loads(next((folder / "out" / run["folder"]).rglob("metrics.json")).read_text())


@pytest.fixture
def work(monkeypatch):
    """Counts the trainings and the tests, each of which loads one model, since the last call."""
    spies = [Mock(wraps=runner.run_training), Mock(wraps=task.load_model)]
    monkeypatch.setattr(runner, "run_training", spies[0])
    monkeypatch.setattr(task, "load_model", spies[1])

    def since():
        counts = tuple(spy.call_count for spy in spies)
        for spy in spies:
            spy.reset_mock()
        return counts

    return since


def test_a_whole_table(scenes, tmp_path, work, capsys):
    command = write(
        tmp_path,
        scenes,
        heads=[FREQUENCY | {"debias": ["none"]}, CAUSAL],
        debias=["none", "TDE", ADJUSTED, {"method": "reweighting", "options": {"beta": 0.9}}],
        seeds=[3, 5],
        baseline="Causal",
        metrics=["R@20", "mR@50", "tail@50"],
    )
    assert main(command) == 0
    assert work() == (6, 10)  # TDE and the adjustment train nothing
    printed = capsys.readouterr().out
    assert "same detector" not in printed and "Missing" not in printed

    rows, runs = by_model(tmp_path), table(tmp_path, "runs")
    assert [*rows] == [
        "Frequency",
        "Causal",
        *(f"Causal + {m}" for m in ("TDE", "adjusted", "reweighting")),
    ]
    for name, row in rows.items():
        for key in ("R@20", "mR@50"):
            values = [metrics(tmp_path, run)[key] for run in runs if run["model"] == name]
            assert float(row[key]) == pytest.approx(statistics.mean(values))
            assert float(row[f"{key} sd"]) == pytest.approx(statistics.stdev(values))
        assert row["seeds"] == "2" and float(row["ms/image"]) > 0
    assert int(rows["Causal"]["parameters"]) > int(rows["Frequency"]["parameters"]) > 0
    assert len({row["mR@50"] for row in rows.values()}) >= 4

    differences = table(tmp_path, "differences")
    assert len(differences) == 4 * 3
    for each in differences:
        expected = float(rows[each["model"]][each["metric"]]) - float(
            rows["Causal"][each["metric"]]
        )
        assert float(each["low"]) <= float(each["difference"]) <= float(each["high"])
        assert float(each["difference"]) == pytest.approx(expected)
        assert each["covers"] == "images and seeds"
    predicates = table(tmp_path, "predicates")
    first = [metrics(tmp_path, r)["per_predicate"]["mR@50"] for r in runs if r["model"] == "Causal"]
    for each in predicates:
        assert float(each["Causal"]) == pytest.approx(
            statistics.mean(f[each["predicate"]] for f in first)
        )
    assert {
        (each["model"], each["setting"], re.sub(r"\(.*(beta 0.9),.*\)", r"(\1)", each["its value"]))
        for each in table(tmp_path, "settings")
    } == {
        ("Frequency", "PREDICTOR", "FrequencyPredictor"),
        ("Causal + TDE", "CAUSAL.EFFECT_TYPE", "TDE"),
        ("Causal + adjusted", "DEBIAS", "logit_adjustment (tau 2.0) at test time"),
        ("Causal + reweighting", "DEBIAS", "reweighting (beta 0.9) in training"),
    }
    assert Image.open(tmp_path / "out/recall.png").width > 500
    assert r"$\pm$" in (tmp_path / "out/table.tex").read_text("utf-8")

    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    before = (moved / "table.md").read_bytes()
    assert main([*command[:-1], str(moved)]) == 0
    assert work() == (0, 0) and (moved / "table.md").read_bytes() == before


def test_runs_of_edited_built_in_code_are_reused_with_a_warning(
    scenes, tmp_path, work, edit_sgg, capsys
):
    command = write(tmp_path, scenes, heads=[FREQUENCY, CAUSAL])
    assert main(command) == 0 and work() == (2, 2)
    folders = {run["model"]: run["folder"].split("/")[1] for run in table(tmp_path, "runs")}

    def flagged():
        capsys.readouterr()
        assert main(command) == 0
        texts = capsys.readouterr().err, (tmp_path / "out/table.md").read_text("utf-8")
        notes = ["".join(re.findall("Made before .*", text)) for text in texts]
        warned, noted = ({row for row in folders if folders[row] in note} for note in notes)
        assert warned == noted
        return warned

    edit_sgg("models/heads/causal.py", "# only a comment")
    edit_sgg("models/heads/imp.py", "UNUSED_BY_THESE_ROWS = 1")
    assert flagged() == set()
    edit_sgg("models/heads/causal.py", "EDITED = 1")
    assert flagged() == {"Causal"} and work() == (0, 0)
    assert "sgg.models.heads.causal" in (tmp_path / "out/table.md").read_text("utf-8")
    shutil.rmtree(tmp_path / "out/runs" / folders["Causal"])
    assert flagged() == set() and work() == (1, 1)
    edit_sgg("models/relation/model.py", "EDITED = 1")
    assert main([*command, "--no-run"]) == 0
    assert "sgg.models.relation.model" in capsys.readouterr().err


def test_a_detector_does_not_depend_on_the_code_of_heads(tmp_path, edit_sgg):
    record_code(tmp_path, tiny.config("detector", {f"{HEAD}.PREDICTOR": "MotifPredictor"}).settings)
    for module in ("heads/motifs", "contexts/motifs", "backbones/resnet"):
        edit_sgg(f"models/{module}.py", "EDITED = 1")
    assert changed_code(tmp_path) == {"sgg.models.backbones.resnet"}


def test_a_run_depends_on_box_arithmetic_and_on_the_defaults(tmp_path, edit_sgg, monkeypatch):
    record_code(tmp_path, tiny.config("predcls").settings)
    monkeypatch.setitem(DEFAULTS, "DATALOADER.NUM_WORKERS", 1)
    assert changed_code(tmp_path) == set()
    monkeypatch.setitem(DEFAULTS, "SOLVER.MOMENTUM", 0.5)
    edit_sgg("structures/boxes.py", "EDITED = 1")
    assert changed_code(tmp_path) == {"sgg.config.defaults", "sgg.structures.boxes"}


def test_a_record_of_code_may_lack_its_version_and_a_newer_one_is_a_change(tmp_path):
    (tmp_path / "code.json").write_text('{"sgg.structures.boxes": "0"}')
    assert changed_code(tmp_path) == {"sgg.structures.boxes"}
    (tmp_path / "code.json").write_text('{"format_version": 2, "modules": []}')
    assert changed_code(tmp_path) == {"the version of sgg"}


def test_only_what_a_change_touches_is_done_again(scenes, tmp_path, work, capsys):
    data = shutil.copytree(scenes["DATASETS.TRAIN"].parent, tmp_path / "data")
    keys = {"data": {"train": "data/train.jsonl", "test": "data/test.jsonl"}}

    def again(*flags, **changes):
        keys.update(changes)
        assert main([*write(tmp_path, **keys), *flags]) == 0
        return work()

    assert again() == (1, 1)
    assert again("--set", "DATALOADER.NUM_WORKERS", "1", heads=[FREQUENCY | {"name": "New"}]) == (
        0,
        0,
    )
    assert again(seeds=[0, 1]) == (1, 1)
    assert again("--set", "TEST.RELATION.NMS", "0.6", seeds=[0]) == (0, 1)
    assert "New: Relation NMS at IoU 0.6" in capsys.readouterr().out
    assert again("--set", f"{HEAD}.FREQUENCY_SMOOTHING", "9") == (1, 1)
    assert "other settings, data or plug-in code" in capsys.readouterr().err
    for split, expected in (("test", (0, 1)), ("train", (1, 1))):
        records = tiny.records(data / f"{split}.jsonl")
        records[0]["objects"][0]["box"][0] += 1
        tiny.write_records(data / f"{split}.jsonl", records)
        assert again() == expected
    assert again("--set", "GLOVE_DIR", str(tmp_path)) == (0, 0)
    (tmp_path / "glove.6B.4d.txt").write_text("on 1 2 3 4")
    assert again("--set", "GLOVE_DIR", str(tmp_path)) == (1, 1)
    (tmp_path / "glove.6B.4d.txt").write_text("on 4 3 2 1")
    assert again("--set", "GLOVE_DIR", str(tmp_path)) == (1, 1)
    (photo := data / records[0]["image"]).touch()
    assert again() == (0, 0)
    photo.write_bytes(photo.read_bytes()[:-9] + b"changed\xff\xd9")
    assert again() == (1, 1)
    next(
        (tmp_path / "out" / table(tmp_path, "runs")[0]["folder"]).rglob("predictions.jsonl")
    ).unlink()
    assert again() == (0, 1)


def test_a_failed_cell_loses_no_other_and_a_mended_plugin_is_trained_anew(
    scenes, tmp_path, work, capsys, forgetting_plugins
):
    sound = (ROOT / "examples/product_head.py").read_text()
    (tmp_path / "mine.py").write_text(sound.replace("first, second =", "first ="))
    shutil.copy(ROOT / "tests/plugins/early_hits.py", tmp_path)
    command = write(
        tmp_path,
        scenes,
        plugins=["mine.py", "early_hits.py"],
        plugin_options={"early": {"within": 100}},
        heads=["ProductHead", FREQUENCY],
        baseline="Frequency",
    )
    assert main(command) == 1
    assert "Missing (ProductHead, predcls, seed 0): " in capsys.readouterr().out
    rows = by_model(tmp_path)
    assert rows["ProductHead"]["R@20"] == ""
    assert float(rows["Frequency"]["early"]) > float(rows["Frequency"]["R@50"]) > 0
    assert work() == (2, 1)
    for text in (sound, sound.replace(".relu()", ".tanh()")):
        forgetting_plugins()
        (tmp_path / "mine.py").write_text(text)
        assert main(command) == 0 and work() == (1, 1)
    covers = {each["metric"]: each["covers"] for each in table(tmp_path, "differences")}
    assert covers["R@20"] == "images" and covers["early"] == ""


def names(folder, *flags, **keys):
    """Return the folders of the first cell's training and test, without running either."""
    assert main([*write(folder, **keys), "--no-run", *flags]) == 1
    _, run, _, test = table(folder, "runs")[0]["folder"].split("/")
    return run, test


@pytest.mark.parametrize("schedule", ["WarmupMultiStepLR", "WarmupReduceLROnPlateau"])
def test_validation_counts_only_where_the_schedule_follows_it(
    schedule, scenes, scene_records, tmp_path
):
    own = {"SOLVER.TO_VAL": True, "SOLVER.SCHEDULE.TYPE": schedule}
    data = {split: str(scenes[f"DATASETS.{split.upper()}"]) for split in ("train", "test")}
    keys = {"heads": [FREQUENCY | {"settings": own}], "data": data | {"val": "val.jsonl"}}
    tiny.write_records(tmp_path / "val.jsonl", scene_records[:2])
    (tmp_path / "list.json").write_text("[[1, 2, 1]]")

    def run(*setting):
        return names(tmp_path, *(["--set", *setting] if setting else []), **keys)[0]

    first = run()
    assert run("TEST.ZERO_SHOT_TRIPLETS", str(tmp_path / "list.json")) == first
    others = [run("SOLVER.VAL_PERIOD", "7"), run("INPUT.MIN_SIZE_TEST", "64")]
    tiny.write_records(tmp_path / "val.jsonl", scene_records[:3])
    assert len({first, *others, run()}) == (4 if "Plateau" in schedule else 1)


def test_a_plugged_in_detector_is_used_and_its_weights_file_counts(
    scenes, tmp_path, capsys, forgetting_plugins
):
    source = (ROOT / "tests/plugins/grid_detector.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("count: int", "file: str; count: int"))
    (weights := tmp_path / "weights.bin").write_text("first")
    chosen = {"MODEL.DETECTOR": {"NAME": "Grid", "OPTIONS": {"file": str(weights)}}}
    keys = {"plugins": ["mine.py"], "settings": QUICK | chosen, "protocols": ["sgdet"]}
    assert main(write(tmp_path, scenes, **keys)) == 0
    assert "Frequency: External detections were used: Grid." in capsys.readouterr().out
    finished = table(tmp_path, "runs")[0]["folder"].split("/")[1]
    weights.write_text("second")
    assert names(tmp_path, scenes=scenes, **keys)[0] != finished


def test_the_command_line_sets_the_options_of_the_files_plugins(
    scenes, tmp_path, forgetting_plugins
):
    metric = str(ROOT / "tests/plugins/early_hits.py")
    command = write(tmp_path, scenes, plugins=[metric], plugin_options={"early": {"within": 100}})
    assert main([*command, "--plugin-option", "early.within", "0"]) == 0
    assert float(by_model(tmp_path)["Frequency"]["early"]) == 0


def test_the_flags_that_a_reader_asks_for_are_there(scenes, tmp_path):
    text = scenes["DATASETS.TRAIN"].read_text("utf-8").replace("circle", "cerclé")
    (tmp_path / "old.jsonl").write_text(text, "cp1252")
    flags = ["--encoding", "cp1252", "--images", str(scenes["DATASETS.TRAIN"].parent)]
    assert main([*write(tmp_path, data="old.jsonl", heads=[CAUSAL]), *flags, "--no-run"]) == 1


def test_published_metrics_stand_apart_and_an_unknown_one_is_named(scenes, tmp_path, capsys):
    figures = {"Frequency": {"predcls": [12.5, 3]}}
    published = {"source": "x", "metrics": ["R@50", "mr@50"], "figures": figures}
    names(tmp_path, scenes=scenes, published=published, metrics=["R@20", "R@50"])
    printed, said = capsys.readouterr()
    assert re.search(r"^Frequency \(published\) +– +12\.50$", printed, re.MULTILINE)
    assert [(row["R@50"], row["published R@50"]) for row in table(tmp_path)] == [("", "0.125")]
    assert "mr@50 is left out" in said and "mean 'mR@50'" in said


def test_one_trained_detector_is_shared_by_all_protocols_on_synthetic_scenes(tmp_path, capsys):
    command = write(
        tmp_path,
        data={"scenes": {"train": 6, "test": 3}},
        settings=QUICK | {"DATASETS": {"VG_VAL_IMAGES": 1}},
        detector={"train": {"SOLVER.MAX_ITER": 3}},
        heads=[CAUSAL | {"protocol_settings": {"sgcls": {"SOLVER.MAX_ITER": 1}}}],
        protocols=["sgcls", "sgdet"],
        metrics=["R@20", "A@20"],
    )
    assert main([*command, "--no-run"]) == 1
    assert "not run yet" in capsys.readouterr().out and not (tmp_path / "out/runs").exists()
    assert main(command) == 0
    assert [(row["protocol"], bool(row["A@20"])) for row in table(tmp_path)] == [
        ("sgcls", True),
        ("sgdet", False),
    ]
    runs = [tiny.saved(path) for path in sorted(tmp_path.glob("out/runs/*"))]
    assert [run["training"]["progress"]["step"] for run in runs] == [1, 2, 3]
    name = "detector.box_head.classify.weight"
    assert all(run["model"][name].equal(runs[-1]["model"][name]) for run in runs)


def test_checkpoints_are_rows_and_keep_their_own_architecture(scenes, sgcls_run, tmp_path, work):
    heads = [{"name": "Old", "checkpoints": {"sgcls": str(sgcls_run)}}]
    wider = {f"{HEAD}.CONTEXT_HIDDEN_DIM": 99}
    command = write(tmp_path, heads=heads, protocols=["sgcls"], settings=QUICK | wider)
    assert main([*command, "--data", str(scenes["DATASETS.TEST"])]) == 0
    own = json.loads(next(sgcls_run.rglob("metrics.json")).read_text())
    assert work() == (0, 1) and float(by_model(tmp_path)["Old"]["mR@100"]) == own["mR@100"]


def test_names_stay_text(scenes, tmp_path):
    name = "=cmd|$x_1$ <b>&\n\\input{y}"
    assert main(write(tmp_path, scenes, heads=[FREQUENCY | {"name": name}, FREQUENCY])) == 0
    assert (
        table(tmp_path)[0]["model"] == f"'{name}" and f"'{name}" in table(tmp_path, "predicates")[0]
    )
    markdown, latex = ((tmp_path / f"out/table.{end}").read_text("utf-8") for end in ("md", "tex"))
    assert markdown.count("=cmd") == markdown.count(r"=cmd\|\$x\_1\$ \<b\>\& \\input{y}") == 3
    assert latex.count("=cmd") == latex.count(r"\& \textbackslash{}input\{y\}") == 3
    assert not list(tmp_path.glob("out/runs/*cmd*"))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"seed": [1]}, "Did you mean 'seeds'"),
        ({"heads": [CAUSAL | {"option": {}}]}, "Did you mean 'options'"),
        ({"data": {"scenes": {"vage": True}}}, "Did you mean 'vague'"),
        ({"SOLVER.MAX_ITER": 1}, "go under `settings`"),
        ({"seeds": [1, 1]}, "seeds has 1 twice"),
        ({"heads": []}, "length >= 1"),
        ({"heads": ["MotifPredicter"]}, "Did you mean 'MotifPredictor'"),
        ({"heads": [FREQUENCY, FREQUENCY]}, "Frequency twice"),
        ({"heads": [{"name": "Nothing"}]}, "either `head`"),
        ({"heads": [CAUSAL | {"options": {"widht": 1}}]}, "widht is not an option"),
        ({"heads": [CAUSAL | {"settings": {"DATASETS.TEST": "x"}}]}, "one data set"),
        ({"heads": [CAUSAL | {"debias": ["TDE"]}]}, "does not list"),
        ({"heads": [{"checkpoints": {"predcls": "absent.pth"}}]}, "no such checkpoint"),
        ({"heads": [FREQUENCY, {"checkpoints": {"sgcls": "x"}}]}, "no checkpoint for predcls"),
        ({"heads": ["MotifPredictor"], "debias": ["TDE"]}, "own `debias` list"),
        ({"debias": ["tde"]}, "Did you mean 'TDE'"),
        ({"debias": [{"name": "adjusted"}]}, "adjusted has no `method`"),
        ({"debias": [{"name": "TDE", "settings": {"DTYPE": "float32"}}]}, "TDE has no `method`"),
        ({"seeds": 3}, "Write a list"),
        ({"heads": [FREQUENCY | {"name": 2024}]}, "in quotes"),
        ({"debias": ["reweighting"]}, "no trainable parameters"),
        ({"debias": [ADJUSTED | {"options": {"tau": -1}}]}, "tau"),
        ({"protocols": ["sggen"]}, "Choose predcls, sgcls, sgdet"),
        ({"protocols": ["sgdet"]}, "needs a trained detector"),
        ({"detector": "absent.pth"}, "no such checkpoint"),
        ({"settings": {"SEED": 1}}, "under `seeds`"),
        ({"settings": {f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE"}}, "under `debias`"),
        ({"settings": {"SOLVER": {"MAX_ITERS": 1}}}, "Did you mean SOLVER.MAX_ITER"),
        ({"baseline": "Frequenzy"}, "Did you mean 'Frequency'"),
        ({"metrics": ["R@30"]}, "no metric 'R@30'"),
        ({"data": None}, "--data"),
        ({"data": "absent.jsonl"}, "no such file"),
        ({"version": 2}, "version"),
        ({"published": {"source": "x", "metrics": [], "figures": {"Y": {}}}}, "not a row"),
    ],
)
def test_a_fault_is_refused_before_any_work(keys, cause, scenes, tmp_path, capsys):
    assert main(write(tmp_path, scenes, **keys)) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_command_line_cannot_switch_a_rows_effect_off(scenes, tmp_path, capsys):
    command = write(tmp_path, scenes, heads=[CAUSAL], debias=["TDE"])
    assert main([*command, "--set", f"{HEAD}.CAUSAL.EFFECT_TYPE", "none"]) == 2
    assert "under `debias`" in capsys.readouterr().err


def test_testing_on_the_training_photos_is_refused(scenes, tmp_path, capsys):
    both = dict.fromkeys(("train", "test"), str(scenes["DATASETS.TRAIN"]))
    assert main(write(tmp_path, data=both)) == 2
    assert "9 of its images are also trained on" in capsys.readouterr().err


def test_a_lone_file_has_a_share_held_out(scenes, tmp_path, capsys):
    assert main(write(tmp_path, data=str(scenes["DATASETS.TRAIN"]))) == 0
    assert "7 training and 2 test images" in capsys.readouterr().out


def narrow(case):
    """The flags that give a shipped experiment the widths of the recorded runs."""
    words = [*CASES[case]["overrides"], "DATASETS.VG_VAL_IMAGES", "2"]
    own = ("USE_GT", "PREDICTOR", "EFFECT_TYPE")
    pairs = zip(words[::2], words[1::2], strict=True)
    return [
        w for pair in pairs if not any(part in pair[0] for part in own) for w in ("--set", *pair)
    ]


@pytest.mark.slow
def test_the_published_checkpoints_experiment(
    recorded_data, recorded_weights, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for protocol in ("predcls", "sgcls", "sgdet"):
        (folder := tmp_path / f"checkpoints/upload_causal_motif_{protocol}").mkdir(parents=True)
        shutil.copy(
            recorded_weights(CASES[f"causal_motifs_sum_tde_{protocol}"]),
            folder / "model_0030000.pth",
        )
        (folder / "last_checkpoint").write_text("/home/someone/model_0030000.pth")
    # The last one comes with its config, in which TDE was left on.
    own = read_overrides(CASES["causal_motifs_sum_tde_sgdet"]["overrides"])
    (folder / "config.yml").write_text(make_config(read_config_file(CONFIG), own).dump())
    flags = narrow("causal_motifs_sum_tde_sgdet")
    assert main(["table", "vg_checkpoints.yaml", "--out", "out", *flags]) == 0
    rows = {(row["protocol"], row["model"]): row for row in table(tmp_path)}
    assert [each["its value"] for each in table(tmp_path, "settings")] == ["TDE"] * 3
    assert len(rows) == 6 and rows["sgdet", "Causal MOTIFS + TDE"]["published mR@50"] == "0.0894"
    for run in table(tmp_path, "runs"):
        own, row = metrics(tmp_path, run), rows[run["protocol"], run["model"]]
        assert all(float(row[key]) == own[key] for key in ("R@100", "mR@100", "zR@100"))


@pytest.mark.slow
def test_the_published_heads_experiment(recorded_data, recorded_weights, tmp_path):
    detector = tmp_path / "detector.pth"
    weights = tiny.saved(recorded_weights(CASES["motifs_sgdet"]))["model"]
    torch.save({"model": {n: t for n, t in weights.items() if ".relation." not in n}}, detector)
    short = [
        "--set",
        "SOLVER.MAX_ITER",
        "1",
        "--set",
        "SOLVER.IMS_PER_BATCH",
        "2",
        "--set",
        "SOLVER.TO_VAL",
        "False",
    ]
    command = [
        "table",
        "vg_heads.yaml",
        "--out",
        str(tmp_path / "out"),
        "--detector",
        str(detector),
    ]
    assert main([*command, *narrow("motifs_sgdet"), *short]) == 0
    rows = table(tmp_path)
    assert len(rows) == 12 and all(row["R@50"] and row["published R@50"] for row in rows)
    differing = {
        (e["protocol"], e["model"])
        for e in table(tmp_path, "settings")
        if "BASE_LR" in e["setting"]
    }
    assert ("sgcls", "IMP") in differing and ("predcls", "IMP") not in differing


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/experiments/*")), ids=lambda p: p.name)
def test_a_shipped_experiment_is_found_by_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, experiment = read_experiment(path.name)
    assert found == path and find_config(experiment.config).is_file()


@pytest.mark.slow
def test_the_example_head_joins_a_table_outside_the_checkout(installed, tmp_path):
    shutil.copy(ROOT / "examples/product_head.py", tmp_path)
    command = write(
        tmp_path,
        data={"scenes": {"train": 4, "test": 2}},
        settings=QUICK | {"DATASETS.VG_VAL_IMAGES": 0},
        heads=[FREQUENCY, "ProductHead"],
    )
    done = installed.run("sgg", *command, "--plugin", "product_head.py", cwd=tmp_path)
    assert "\nProductHead " in done.stdout and by_model(tmp_path)["ProductHead"]["seeds"] == "1"


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_killed_table_resumes_to_the_same_metrics_in_two_processes(scenes, tmp_path):
    settings = QUICK | {"SOLVER.MAX_ITER": 40, "SOLVER.CHECKPOINT_PERIOD": 2}
    commands = {}
    for name in ("whole", "killed"):
        (tmp_path / name).mkdir()
        commands[name] = write(
            tmp_path / name, scenes, heads=[CAUSAL], seeds=[0, 1, 2], settings=settings
        )
    assert main(commands["whole"]) == 0

    words, environment = ["-m", "sgg", *commands["killed"]], tiny.environment()
    with subprocess.Popen([sys.executable, *words], env=environment) as process:
        while not list(tmp_path.glob("killed/out/runs/*-1-*/last_checkpoint")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    subprocess.run([sys.executable, *tiny.torchrun(), *words], env=environment, check=True)
    logs = [path.read_text() for path in sorted(tmp_path.glob("killed/out/runs/Causal*/log.txt"))]
    assert [(log.count("Training predcls"), "Resuming from" in log) for log in logs] == [
        (1, False),
        (2, True),
        (1, False),
    ]
    killed, whole = ([r | {"folder": ""} for r in table(tmp_path / n, "runs")] for n in commands)
    assert killed == whole
