import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from sgg.config.build.model import build_model, validate_config
from sgg.config.load import make_config, read_config_file, read_overrides, read_shipped_config
from sgg.config.roles import ROLES, declarations, only, select_keys, without
from sgg.config.schema import DEFAULTS, OPEN_NODES, RESNET_DEPTHS
from sgg.config.yaml_file import read_yaml
from sgg.data.synthetic import VOCABULARY
from sgg.models.backbones.resnet import STAGE_BLOCKS
from sgg.structures.errors import ConfigError
from tests import tiny
from tests.tiny import HEAD, ROOT


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-3", 0.001),
        ("SOLVER.BIAS_LR_FACTOR", "1.5", 1.5),
        ("SOLVER.MAX_ITER", "5e4", 50_000),
        ("SOLVER.STEPS", "(30000, 45000)", (30000, 45000)),
        ("SOLVER.STEPS", "[]", ()),
        ("INPUT.MIN_SIZE_TRAIN", "600", (600,)),
        ("MODEL.RELATION_ON", "false", False),
        ("MODEL.RPN.ANCHOR_SIZES", "((8, 16), (32, 64))", ((8, 16), (32, 64))),
        ("DATASETS.TRAIN", '("a.jsonl", "2024")', ("a.jsonl", "2024")),
        ("DATASETS.TRAIN", "my data/café.jsonl", ("my data/café.jsonl",)),
        ("DATASETS.TO_TEST", "None", None),
        ("OUTPUT_DIR", "1e3", "1e3"),
        ("OUTPUT_DIR", "2026_01", "2026_01"),
        ("OUTPUT_DIR", "run,1", "run,1"),
        ("OUTPUT_DIR", r"C:\runs\new", r"C:\runs\new"),
        ("MODEL.WEIGHT", "''", ""),
        (f"{HEAD}.CAUSAL.EFFECT_TYPE", "none", "none"),
    ],
)
def test_values_as_people_type_them(key, text, value):
    found = read_overrides([key, text])[key]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("key", "text", "said"),
    [
        ("SOLVER.MAX_ITERS", "5", "Did you mean SOLVER.MAX_ITER?"),
        ("solver.max_iter", "5", "Did you mean SOLVER.MAX_ITER?"),
        ("EFFECT_TYPE", "TDE", f"Did you mean {HEAD}.CAUSAL.EFFECT_TYPE?"),
        (f"{HEAD}.CAUSAL.EFFECT_TYPE", "tde", "none, TDE, NIE, TE. Did you mean 'TDE'?"),
        ("SOLVER.MAX_ITER", "many", "must be a number"),
        ("SOLVER.MAX_ITER", "2.5", "whole number"),
        ("SOLVER.MAX_ITER", "-1", "at least 0"),
        ("SOLVER.IMS_PER_BATCH", "0", "at least 1"),
        ("MODEL.RPN.NMS_THRESH", "70", "from 0 to 1"),
        ("INPUT.PIXEL_MEAN", "(1, 2)", "3 numbers"),
        ("MODEL.RELATION_ON", "maybe", "True or False"),
        ("MODEL.MASK_ON", "True", "does not support"),
        ("MODEL.FPN.USE_GN", "True", "MODEL.BACKBONE.NORM group"),
        ("TEST.BBOX_AUG.ENABLED", "True", "does not support"),
    ],
)
def test_bad_settings_are_named(key, text, said):
    with pytest.raises(ConfigError) as caught:
        read_overrides([key, text])
    assert key in str(caught.value) and said in str(caught.value)


def test_every_key_has_a_role():
    declared = {each.key: each.role for each in declarations()}
    assert declared.keys() == {*DEFAULTS, *OPEN_NODES}
    assert [key for key, role in declared.items() if role not in ROLES] == []


def test_keys_are_selected_by_role_or_pattern():
    settings = {"SEED": 1, "OUTPUT_DIR": "run", f"{HEAD}.OPTIONS.widths.first": 2}
    assert only(settings, select_keys("runtime", "SEED")) == {"SEED": 1, "OUTPUT_DIR": "run"}
    assert without(settings, select_keys("model")) == {"SEED": 1, "OUTPUT_DIR": "run"}
    with pytest.raises(KeyError, match="RENAMED"):
        select_keys("SOLVER.RENAMED")


def test_a_config_remembers_which_keys_the_user_set():
    config = make_config({"SEED": 1, "DTYPE": "bfloat16"}, overrides={"SEED": 2})
    for each in (config, config.updated({"OUTPUT_DIR": "run"}), pickle.loads(pickle.dumps(config))):
        assert (each.SEED, each.DTYPE, each.overrides) == (2, "bfloat16", {"SEED"})
    with pytest.raises(AttributeError):
        config.SOLVER.MAX_ITER = 3


def test_a_key_without_a_value():
    with pytest.raises(ConfigError, match="left over, near 'SEED'"):
        read_overrides(["DTYPE", "float32", "SEED"])


def test_all_unknown_keys_of_a_file_come_in_one_message(tmp_path):
    path = tmp_path / "fork.yaml"
    path.write_text("GLOBAL_SETTING: {DATASET_CHOICE: VG}\nMODEL: {TWO_STAGE_ON: true}\nSEED: 3\n")
    with pytest.raises(ConfigError, match=r"(?s)fork.yaml.*DATASET_CHOICE.*MODEL.TWO_STAGE_ON"):
        read_config_file(path)


CLEAN = (
    'OUTPUT_DIR: "./café"\nSOLVER:\n  STEPS: (10, 20)\n  BASE_LR: 1e-3\nMODEL:\n  MASK_ON: False\n'
)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        CLEAN.replace("\n", "  \r\n\r\n").encode(),
        CLEAN.replace("(10, 20)", "!!python/tuple [10, 20]").encode(),
        f"---\n# mine\n{CLEAN}TEST:\nPATHS_CATALOG: /elsewhere/paths_catalog.py".encode(),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    (tmp_path / "c.yaml").write_bytes(content)
    expected = {"OUTPUT_DIR": "./café", "SOLVER.STEPS": (10, 20), "SOLVER.BASE_LR": 0.001}
    assert read_config_file(tmp_path / "c.yaml") == expected


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"SOLVER:\n\tMAX_ITER: 3", "line 2"),
        (b"OUTPUT_DIR: caf\xe9\n", "UTF-8"),
        (b"- a\n- b", "not a config"),
        (b"SEED: !!python/object/apply:os.getpid []", "cannot be read as YAML"),
        (b"MODEL: &m {RPN: *m}", "cannot be read as YAML"),
    ],
)
def test_bad_files(content, said, tmp_path):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"c.yaml.*{said}"):
        read_config_file(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    "path",
    [p for p in sorted((ROOT / "configs").glob("*.yaml")) if "VGG" not in p.name],
    ids=lambda p: p.name,
)
def test_a_shipped_config_is_found_from_anywhere_and_survives_saving(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = make_config(read_config_file(f"configs/{path.name}"))
    (tmp_path / "saved.yml").write_text(config.dump(), encoding="utf-8")
    assert make_config(read_config_file("saved.yml")).settings == config.settings


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("e2e_*.yaml")), ids=lambda p: p.name
)
def test_the_originals_configs_keep_its_attribute_loss(path):
    head = make_config(read_config_file(path)).MODEL.ROI_ATTRIBUTE_HEAD
    assert (head.ATTRIBUTE_LOSS_WEIGHT, head.POS_WEIGHT) == (1, 50)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({f"{HEAD}.PREDICTOR": "MotifsPredictor"}, "Did you mean 'MotifPredictor'"),
        (
            {f"{HEAD}.PREDICTOR": "MotifPredictor", f"{HEAD}.CAUSAL.EFFECT_TYPE": "TDE"},
            "EFFECT_TYPE is TDE, which MotifPredictor does not support",
        ),
        ({f"{HEAD}.USE_GT_OBJECT_LABEL": True}, "labels need ground-truth boxes"),
        ({f"{HEAD}.PREDICT_USE_VISION": False}, "needs that branch"),
        ({f"{HEAD}.OPTIONS.hiden_dim": 3}, "Did you mean 'hidden_dim'"),
        ({f"{HEAD}.OPTIONS.fusion": "gat"}, "one of sum, gate. Did you mean 'gate'"),
        ({f"{HEAD}.OPTIONS.hidden_dim": "wide"}, "Expected `int`"),
        ({"MODEL.RPN.ANCHOR_STRIDE": 16}, "have strides"),
        ({"MODEL.RPN.ANCHOR_SIZES": (8, 16)}, "Give 5 sizes"),
        ({"MODEL.ROI_BOX_HEAD.POOLER_SCALES": 0.0625}, "have scales"),
    ],
)
def test_settings_at_odds(settings, said):
    config = tiny.config(settings)
    with pytest.raises(ConfigError, match=said):
        validate_config(config)
        build_model(config, VOCABULARY)


def test_a_file_starts_from_its_base(tmp_path):
    (tmp_path / "first.yaml").write_text("_BASE_: scenes_small.yaml\nSEED: 3\nDTYPE: bfloat16")
    (tmp_path / "second.yaml").write_text("_BASE_: first.yaml\nSEED: 4")
    expected = read_config_file("scenes_small.yaml") | {"SEED": 4, "DTYPE": "bfloat16"}
    assert read_config_file(tmp_path / "second.yaml") == expected


@pytest.mark.parametrize(("base", "said"), [("c.yaml", "its own _BASE_"), ("no.yaml", "no.yaml")])
def test_a_bad_base(base, said, tmp_path):
    (tmp_path / "c.yaml").write_text(f"_BASE_: {base}")
    with pytest.raises(ConfigError, match=f"c.yaml.*{said}"):
        read_config_file(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("content", "expected", "warning"),
    [
        ("# nothing yet\n", {}, "holds no settings"),
        (
            "SOLVER: {MAX_ITER: 3}\nSOLVER: {GAMMA: 1}",
            {"SOLVER.GAMMA": 1},
            "line 2: SOLVER appears",
        ),
        (
            "DATASETS: {TRAIN: &all [a, b], TEST: *all}",
            {"DATASETS.TRAIN": ("a", "b"), "DATASETS.TEST": ("a", "b")},
            "",
        ),
        (
            "MODEL:\n  RPN: &a {<<: {POSITIVE_FRACTION: 1}, POSITIVE_FRACTION: 0.5}\n"
            "  ROI_HEADS: {<<: *a}",
            {"MODEL.RPN.POSITIVE_FRACTION": 0.5, "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5},
            "",
        ),
    ],
)
def test_what_the_original_loads_is_read(content, expected, warning, tmp_path, caplog):
    (tmp_path / "c.yaml").write_text(content)
    assert read_config_file(tmp_path / "c.yaml") == expected
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_other_yaml_files_may_not_repeat_a_key(tmp_path):
    (tmp_path / "e.yaml").write_text("seeds: [1]\nseeds: [2]")
    with pytest.raises(ConfigError, match="line 2: seeds appears twice"):
        read_yaml(tmp_path / "e.yaml")


@pytest.mark.parametrize("form", ["[{0}, {0}]", "{{a: {0}, b: {0}}}", "{{<<: [{0}, {0}]}}"])
def test_aliases_that_multiply_are_refused(form, tmp_path):
    levels = [f"  - &n{n + 1} " + form.format(f"*n{n}") for n in range(60)]
    (tmp_path / "c.yaml").write_text("\n".join(["SEED:", "  - &n0 {x: 1}", *levels]))
    with pytest.raises(ConfigError, match=r"c.yaml: line \d+: is over 1 MB once its aliases"):
        read_config_file(tmp_path / "c.yaml")


def test_a_long_file_is_read_whole_and_its_faults_are_told_briefly(tmp_path):
    names = [f"k{n}: v" for n in range(2500)]
    path = tmp_path / "c.yaml"
    path.write_text(f"MODEL: {{DETECTOR: {{RENAME: {{{', '.join(names)}}}}}}}")
    assert len(read_config_file(path)) == 2500
    path.write_text("\n".join([f"SEED: {[[1] * 50] * 50}", *names[:300]]))
    with pytest.raises(ConfigError, match=r"(?s)SEED is \[\[1.*and 201 more$") as caught:
        read_config_file(path)
    assert len(str(caught.value)) < 5000


def test_the_depths_on_offer_are_those_of_the_backbone():
    assert tuple(STAGE_BLOCKS) == RESNET_DEPTHS


def test_reading_settings_and_data_options_imports_no_torch_and_no_scorer():
    program = (
        "import sys, sgg.cli.hints, sgg.cli.options, sgg.config.load as load, sgg.config.roles;"
        "load.read_shipped_config('open_vocab.yaml'); load.read_overrides(['SEED', '1']);"
        "print(*{'torch', 'scipy', 'matplotlib', 'sgg.evaluation.api'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


def test_the_quick_reader_of_shipped_configs_agrees_with_the_careful_one():
    paths = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    assert paths
    for path in paths:
        assert read_shipped_config(path.name) == read_config_file(path), path
