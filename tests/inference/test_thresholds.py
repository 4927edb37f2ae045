"""The PREDICT section, each detector's own threshold, and the warning of empty graphs."""

import pytest
import torch

import sgg
from sgg.cli.main import main
from sgg.config.load import check_settings
from sgg.experiments.run_ids import settings_digest
from sgg.inference.postprocess import Thresholds
from sgg.models.detectors import hub
from sgg.models.detectors.base import FunctionDetector
from sgg.models.heads.frequency import FrequencyHead
from sgg.structures.errors import ConfigError
from tests import tiny
from tests.inference.stand_ins import FREQUENCY, LABELS, picture, save_model, save_photos
from tests.inference.test_hub_detector import NAMES, grounding_dino, owl

BOXES, SCORES = [[0, 0, 20, 20], [30, 30, 50, 50], [60, 10, 90, 40]], [0.9, 0.15, 0.1]


def three_objects(photo):
    return BOXES, LABELS[:3], SCORES


@pytest.fixture
def predict(untrained, tmp_path, monkeypatch, capsys):
    """Runs in a folder that holds two photos, and returns the log."""
    monkeypatch.chdir(save_photos(tmp_path / "photos", 2).parent)

    def run(*words, status=0):
        assert main(["predict", "photos", "--model", str(untrained), *map(str, words)]) == status
        return capsys.readouterr().err

    return run


@pytest.fixture
def asked(monkeypatch):
    """Every hub detector finds three objects. Gives the name and size of each that was loaded."""
    loaded = []

    def load(setup, device, names, size, dtype, is_size_asked):
        loaded.append((setup.name, size))
        return FunctionDetector(setup, three_objects)

    monkeypatch.setattr("sgg.inference.torch_loading.load_hub_detector", load)
    return loaded


def test_a_models_thresholds_act_on_detections_alone(tmp_path):
    strict = {"PREDICT.MIN_OBJECT_SCORE": 0.12, "PREDICT.MIN_SCORE": 0.5}
    model = sgg.load(save_model(tmp_path / "m.pth", "sgdet", strict), detector=three_objects)
    for graph in (model.predict(picture()), *model.predict_many([picture()])):
        assert (len(graph.boxes), len(graph.pairs)) == (2, 0)
    graph = model.predict(picture(), min_score=0, min_object_score=0)
    assert (len(graph.boxes), len(graph.pairs)) == (3, 3)
    assert len(model.predict(picture(), BOXES, LABELS[:3], scores=SCORES).pairs) == 6


def test_the_command_takes_them_too(predict, asked):
    predict("--detector", "a/b", "--set", "PREDICT.MIN_OBJECT_SCORE", 0.12, "--out", "a.jsonl")
    assert [len(row["objects"]) for row in tiny.records("a.jsonl")] == [2, 2]
    assert "min_object_score" in predict("--detector", "a/b", "--out", "a.jsonl", status=2)


def test_the_config_names_the_detector_and_its_size(asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "starter.yaml").write_text("PREDICT: {SHOW_FROM: 0.9}")  # not the shipped one
    other = {"PREDICT.DETECTOR": "lab/other", "PREDICT.DETECTOR_SIZE": 64}
    for options in ({}, {"settings": other}, {"detector": "lab/third"}):
        pipeline = sgg.load("starter", **options).pipeline
        monkeypatch.setattr(pipeline.validator, "check_detector", lambda _: None)
        show_from = 0 if "detector" in options else 0.05  # it suits one detector's scores
        assert pipeline.detector and pipeline.thresholds == Thresholds(show_from=show_from)
    assert asked == [("facebook/detr-resnet-50", 512), ("lab/other", 64), ("lab/third", None)]


def test_a_pixel_free_head_gets_only_a_detector_that_was_asked_for(asked, tmp_path, monkeypatch):
    monkeypatch.setattr(FrequencyHead, "takes_any_label", True)
    path = save_model(tmp_path / "m.pth", "predcls", FREQUENCY)
    with pytest.raises(ConfigError, match="Give it --boxes or --detector"):
        sgg.load(path).predict(picture())
    sgg.load(path, settings={"PREDICT.DETECTOR": "lab/config"}).predict(picture())
    with monkeypatch.context() as patch:
        patch.setattr(FrequencyHead, "default_detector", "lab/head")
        sgg.load(path).predict(picture())
    assert [name for name, _ in asked] == ["lab/config", "lab/head"]


@pytest.mark.parametrize("is_first_release", [False, True])
def test_detr_stays_where_it_was_the_default(asked, tmp_path, monkeypatch, is_first_release):
    """That is under the starter's head, and under any such head that the first release saved."""
    monkeypatch.setattr(FrequencyHead, "takes_any_label", True)
    head = FREQUENCY if is_first_release else {f"{tiny.HEAD}.PREDICTOR": "LabelGeometryPredictor"}
    path = save_model(tmp_path / "m.pth", "predcls", head)
    if is_first_release:
        stored = torch.load(path)
        del stored["config"]["PREDICT.DETECTOR"]
        torch.save(stored, path)
    assert len(sgg.load(path).predict(picture()).boxes) == 3
    assert asked == [("facebook/detr-resnet-50", 512)]


@pytest.mark.parametrize(
    ("key", "value"),
    [("MIN_SCORE", None), ("MIN_OBJECT_SCORE", 2), ("SHOW_FROM", -1), ("DETECTOR_SIZE", 8)],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(ConfigError, match=f"PREDICT.{key} is"):
        check_settings({f"PREDICT.{key}": value}, "settings")


def test_the_keys_change_no_identity(untrained):
    changed = {"PREDICT.SHOW_FROM": 0.5}
    assert settings_digest(changed) == settings_digest({})
    assert not any("PREDICT." in key for key in sgg.load(untrained).pipeline.identity())


@pytest.mark.parametrize(
    ("make", "family", "least"),
    [(owl, "OwlViT", 0.08), (owl, "Owlv2", 0.1), (grounding_dino, "GroundingDino", 0.25)],
)
def test_each_family_has_its_own_threshold(tmp_path, untrained, make, family, least):
    import transformers

    folder, rename = make(transformers, tmp_path, family), dict(zip(NAMES, LABELS, strict=False))
    detector = sgg.load(untrained, detector=folder, names=NAMES, rename=rename).pipeline.detector
    assert (detector.default_min_score, detector.former_min_score) == (least, 0.2)


@pytest.mark.parametrize("output", [("--out", "a.jsonl"), ("--features", "a.h5")])
def test_a_run_resumes_with_the_threshold_that_it_began_with(predict, tmp_path, output):
    import transformers

    words = ["--detector", owl(transformers, tmp_path / "owl", "OwlViT"), "--names", *LABELS]

    def run(*more):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                hub._OpenDetector,
                "_run",
                lambda self, *seen: hub.with_objects(seen[-1], *three_objects(None)),
            )
            return predict(*words, *output, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(hub._MIN_SCORES, "owlvit")
        run()
    save_photos(tmp_path / "photos", 3)
    said = run()
    assert "was 0.2, and resumes with that" in said and "threshold of 0.2 left 3 of 3" in said
    for more in (["--overwrite"], []):
        said = run(*more)
        assert "resumes with that" not in said and "threshold" not in said


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        (["--min-object-score", 0.5], "object threshold of 0.5 left 2 of 2"),
        (["--min-score", 0.5], "triplet threshold of 0.5 left 2 of 2"),
        (["--show-from", 0.5, "--draw", "drawn"], "triplet threshold of 0.5 left 2 of 2"),
        (["--show-from", 0.5], None),
        (["--max-objects", 1], None),
        ([], None),
    ],
)
def test_a_threshold_that_empties_most_graphs_is_named(predict, asked, words, warning):
    said = predict("--detector", "a/b", "--out", "a.jsonl", *words)
    assert said.count("threshold") == bool(warning)
    assert not warning or (warning in said and f"Lower it with {words[0]}." in said)


def test_so_is_that_of_the_models_own_detector(predict):
    assert "object threshold of 1 left 2 of 2" in predict("--min-object-score", 1)
