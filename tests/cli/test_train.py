"""What `sgg train` and `sgg test` tell their user."""

import sgg
from sgg.cli.main import main
from sgg.formats.builtin.vg150 import Vg150
from tests import manual, tiny
from tests.formats.samples import record, save_lines
from tests.inference.stand_ins import FREQUENCY

PAIR = [("man", [0, 0, 40, 40]), ("horse", [20, 20, 90, 90])]
CATALOG = "VG_stanford_filtered_with_attribute"


def test_on_visual_genome_the_images_left_out_and_the_zero_shot_list_are_named(
    tmp_path, monkeypatch, capsys
):
    relations = [[(0, "on", 1)]] * 3 + [[]] * 2 + [[(0, "near", 1)]] * 2 + [[]]
    lines = [record(n, PAIR, each, size=(1024, 99)) for n, each in enumerate(relations)]
    table = sgg.read(save_lines(tmp_path / "g.jsonl", lines)).table()
    Vg150().write(tmp_path / "vg", {"train": table[:5], "test": table[5:]}, table.vocabulary)
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path))
    data = {f"DATASETS.{split.upper()}": f"{CATALOG}_{split}" for split in ("train", "test")}
    data["DATASETS.VG_VAL_IMAGES"] = 0

    assert tiny.train(tmp_path / "run", "predcls", FREQUENCY, data, test=True) == 0
    report, log = capsys.readouterr()
    assert "_train: images left out for having no relation: 2" in log and "on 3 images" in log
    assert "_test: images left out for having no relation: 1" in log and "2 scored" in report
    assert "Zero-shot triplets: derived" in report

    (tmp_path / "vg/zeroshot_triplet.pytorch").write_text("[[1, 2, 1]]")
    assert main(["test", "--model", str(tmp_path / "run"), "--out", str(tmp_path / "again")]) == 0
    report = capsys.readouterr().out
    assert "the fixed list of 1 in" in report and "zeroshot_triplet.pytorch" in report


def test_a_truncated_checkpoint_gives_no_scores(untrained, tmp_path, capsys):
    (cut := tmp_path / "cut.pth").write_bytes(untrained.read_bytes()[:5000])
    assert main(["test", "--model", str(cut), "--out", str(tmp_path / "out")]) == 2
    assert "cut.pth" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_hold_out_that_rounds_to_no_image_is_named_as_the_cause(tmp_path, capsys):
    data = {"DATASETS.TRAIN": manual.write_scenes(tmp_path / "few.jsonl", range(3))}
    split = {"DATASETS.TEST": "", "DATASETS.VAL": "", "DATASETS.HOLD_OUT": 0.1}
    assert tiny.train(tmp_path / "run", "predcls", data, split, test=True) == 2
    assert "raise DATASETS.HOLD_OUT" in capsys.readouterr().err
