"""Settings that have no effect."""

import pytest

from sgg.config.build.unused import warn_of_unused_settings
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.config.schema import HEAD
from tests import tiny

FUSION, CONTEXT = f"{HEAD}.CAUSAL.FUSION_TYPE", f"{HEAD}.CAUSAL.CONTEXT_LAYER"
MOTIFS = {"MODEL.RELATION_ON": True}
CAUSAL = MOTIFS | {f"{HEAD}.PREDICTOR": "CausalAnalysisPredictor"}


@pytest.mark.parametrize(
    ("base", "key", "value", "is_unused"),
    [
        (MOTIFS, FUSION, "sum", True),
        (MOTIFS, CONTEXT, "vctree", True),
        (CAUSAL, FUSION, "gate", False),
        (CAUSAL | {f"{HEAD}.OPTIONS.fusion": "sum"}, FUSION, "gate", True),
        (CAUSAL, f"{HEAD}.PREDICT_USE_BIAS", "True", False),
        (MOTIFS, f"{HEAD}.CAUSAL.EFFECT_TYPE", "none", False),
        (MOTIFS, f"{HEAD}.TRANSFORMER.NUM_HEAD", "4", True),
        (MOTIFS, "MODEL.RPN.NMS_THRESH", "0.5", False),
        (MOTIFS | {"MODEL.DETECTOR.NAME": "Hub"}, "MODEL.RPN.NMS_THRESH", "0.5", True),
        (MOTIFS, "DATASETS.DETECTIONS", "found.jsonl", True),
        (MOTIFS, f"{HEAD}.NUM_CLASSES", "51", True),
    ],
)
def test_an_override_that_nothing_reads_is_named(base, key, value, is_unused, caplog):
    warn_of_unused_settings(make_config(base, overrides=read_overrides([key, value])))
    assert (f"{key}: no effect" in caplog.text) == is_unused


def test_the_shipped_configs_draw_no_warning(caplog):
    for path in (tiny.ROOT / "configs").glob("*.yaml"):
        warn_of_unused_settings(make_config(read_config_file(path)))
    assert not caplog.text


def test_training_warns_of_a_choice_in_the_config_file(tmp_path, capsys):
    config = tmp_path / "mine.yaml"
    config.write_text(f"_BASE_: scenes_small.yaml\nMODEL.RELATION_ON: true\n{FUSION}: gate\n")
    out = ["OUTPUT_DIR", str(tmp_path / "run"), "DATASETS.TRAIN", "''"]
    tiny.main(["train", "--config-file", str(config), *out, f"{HEAD}.PREDICTOR", "MotifPredictor"])
    assert f"{FUSION}: no effect, since the head MotifPredictor" in capsys.readouterr().err
