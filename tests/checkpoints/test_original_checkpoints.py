"""The original's files, as they really come."""

import json
import pickle
import shutil

import pytest
import torch
import yaml

from sgg.checkpoints.load_model import load_model
from sgg.cli.main import main
from sgg.compat.tensor_names import original_name
from sgg.config.build.model import build_model
from sgg.config.load import make_config, read_config_file, read_overrides
from sgg.formats.vocabulary_file import vg150
from tests import tiny
from tests.reference.recorded import CASES, CONFIG, made_up_weights, words

CASE = CASES["causal_motifs_sum_tde_sgcls"]
PREDICTOR = "module.roi_heads.relation.predictor."
SMALL = {"INPUT__MIN_SIZE_TEST": 64, "INPUT__MIN_SIZE_TRAIN": 64, "SOLVER__IMS_PER_BATCH": 2}


@pytest.fixture(scope="module")
def tensors():
    return made_up_weights(CASE["manifest"])


@pytest.fixture
def try_weights(recorded_data, tmp_path, capsys):
    def run(tensors, case=CASE, **settings):
        torch.save({"model": tensors}, tmp_path / "w.pth")
        settings = SMALL | settings | {"MODEL__WEIGHT": tmp_path / "w.pth", "OUTPUT_DIR": tmp_path}
        return main(["test", *words(case, **settings)]), capsys.readouterr().err

    return run


def save_as_published(tensors, path, monkeypatch):
    """torch 1.4's format, CUDA storages, half-precision frozen norms, and optimizer state."""
    model = {n: t.half() if ".bn" in n or "downsample.1" in n else t for n, t in tensors.items()}
    optimizer = {
        "state": {140: {"momentum_buffer": torch.ones(3)}},
        "param_groups": [{"lr": 0.002, "params": [140]}],
    }
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        content = {"model": model, "optimizer": optimizer, "iteration": 28000}
        torch.save(content, path, _use_new_zipfile_serialization=False)
    assert b"cuda:0" in path.read_bytes()
    return model


@pytest.fixture
def published(tensors, tmp_path, monkeypatch):
    folder = tmp_path / "upload"
    folder.mkdir()
    model = save_as_published(tensors, folder / "model_0028000.pth", monkeypatch)
    (folder / "last_checkpoint").write_text("/content/My Drive/upload/model_0028000.pth\n")
    config = make_config(read_config_file(CONFIG), read_overrides(words(CASE, **SMALL)[2:]))
    stored = yaml.safe_load(config.dump()) | {"DTYPE": "float16", "OUTPUT_DIR": "/home/user/upload"}
    stored["MODEL"] |= {"DEVICE": "cuda", "MASK_ON": False}
    (folder / "config.yml").write_text(yaml.safe_dump(stored))
    return folder, model, config


def test_a_published_folder_loads_whole(published):
    folder, stored, config = published
    model = load_model(folder, config.updated({"MODEL.DEVICE": "cpu"})).model
    variance = model.detector.backbone.body.stem.norm.running_var
    assert torch.equal(variance, stored["module.backbone.body.stem.bn1.running_var"].float())
    assert torch.equal(model.head.geometry_mean.mean, stored[f"{PREDICTOR}untreated_spt"])
    assert model.vocabulary.objects == vg150().objects
    assert model.head.context.input_order.is_set


def test_the_documented_test_command_and_the_folders_own_config_agree(
    published, recorded_data, tmp_path, capsys
):
    folder = published[0]
    run = {"OUTPUT_DIR": folder, "MODEL__PRETRAINED_DETECTOR_CKPT": folder, "DTYPE": "float16"}
    assert (
        main(["test", "--local_rank=0", *words(CASE, GLOVE_DIR="/home/user/glove", **SMALL, **run)])
        == 0
    )
    said = capsys.readouterr().err
    assert (
        said.count("float16 is for GPUs") == 1 and f"Loaded {folder / 'model_0028000.pth'}" in said
    )
    assert main(["test", "--model", str(folder), "--out", str(tmp_path / "own")]) == 0
    first, second = (
        next(each.rglob("metrics.json")).read_text() for each in (folder, tmp_path / "own")
    )
    assert first == second


def test_training_resumes_from_a_published_folder_and_loses_none_of_it(
    published, recorded_data, capsys
):
    folder = published[0]
    for name in ("model_0002000.pth", "model_final.pth"):
        (folder / name).write_text("theirs")
    run = {"OUTPUT_DIR": folder, "SOLVER__MAX_ITER": 28002, "SOLVER__CHECKPOINT_PERIOD": 1}
    command = ["train", "--skip-test", *words(CASE, SOLVER__KEEP_CHECKPOINTS=1, **SMALL, **run)]
    assert main([*command, "MODEL.RELATION_ON", "False", "MODEL.WEIGHT", "other.pth"]) == 2
    said = capsys.readouterr().err
    assert "MODEL.RELATION_ON was True" in said and "'other.pth'" in said

    assert main(command) == 0
    (row,) = tiny.records(folder / "metrics.jsonl")
    assert (row["step"], row["lr"]) == (28002, pytest.approx(0.002))
    assert sorted(path.stem for path in folder.glob("*.pth")) == [
        *("model_0002000", "model_0028000", "model_0028002", "model_final", "model_final.original"),
    ]
    assert (folder / "model_final.original.pth").read_text() == "theirs"


def test_predcls_weights_cannot_label_objects(tensors, try_weights):
    untrained = {n: t * 0 if "decoder_rnn" in n and "bias" in n else t for n, t in tensors.items()}
    status, said = try_weights(untrained)
    assert status == 2 and "sgcls needs layers that it never trained" in said
    assert try_weights(untrained, MODEL__ROI_RELATION_HEAD__USE_GT_OBJECT_LABEL=True)[0] == 0


@pytest.mark.parametrize("head", ["imp", "vctree", "transformer"])
def test_nor_can_those_of_the_other_heads(head, try_weights):
    case = CASES[f"{head}_sgcls"]
    config = make_config(read_config_file(CONFIG), read_overrides(words(case)[2:]))
    fresh = build_model(config, vg150()).head.state_dict()
    stored = made_up_weights(case["manifest"])
    for name in fresh:
        if "decoder.cell" in name or name.startswith(("classify_nodes", "context.classify")):
            stored[f"module.{original_name(f'head.{name}')}"] = fresh[name]
    status, said = try_weights(stored, case)
    assert status == 2 and "sgcls needs layers that it never trained" in said


def test_vctree_weights_of_predcls_need_no_decoder_mean(try_weights):
    case = CASES["causal_vctree_sum_tde_predcls"]
    stored = made_up_weights(case["manifest"])
    stored[f"{PREDICTOR}context_layer.untreated_dcd_feat"].zero_()
    assert try_weights(stored, case)[0] == 0


KEEPS_ORDER = "keeps the original's input order"


@pytest.fixture
def fine_tune(recorded_data, recorded_weights, tmp_path, capsys):
    def run(case, start, **settings):
        paths = {"OUTPUT_DIR": tmp_path / "run", "MODEL__WEIGHT": recorded_weights(start)}
        steps = {"SOLVER__MAX_ITER": 1, "SOLVER__PRE_VAL": False}
        assert (
            main(["train", "--skip-test", *words(case, **SMALL, **paths, **steps, **settings)]) == 0
        )
        capsys.readouterr()
        assert main(["test", *words(case, **SMALL, OUTPUT_DIR=tmp_path / "run")]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("start", "option", "keeps"),
    [("vctree_sgcls", None, True), ("vctree_sgcls", False, False), ("motifs_sgcls", None, False)],
)
def test_the_input_order_outlasts_fine_tuning_and_is_reported(start, option, keeps, fine_tune):
    chosen = {} if option is None else {"MODEL__ROI_RELATION_HEAD__OPTIONS__as_original": option}
    assert (KEEPS_ORDER in fine_tune(CASES["vctree_sgcls"], CASES[start], **chosen)) == keeps


def test_an_originals_vctree_can_be_tested_in_either_order(try_weights):
    case = CASES["causal_vctree_sum_tde_predcls"]
    stored, fair = (
        made_up_weights(case["manifest"]),
        "MODEL__ROI_RELATION_HEAD__OPTIONS__as_original",
    )
    assert KEEPS_ORDER in try_weights(stored, case)[1]
    status, said = try_weights(stored, case, **{fair: False})
    assert status == 0 and KEEPS_ORDER not in said


def test_missing_extra_and_misshapen_tensors_are_all_named(tensors, try_weights):
    changed = dict(tensors) | {f"{PREDICTOR}uni_gate.weight": torch.ones(2)}
    changed[f"{PREDICTOR}post_emb.weight"] = torch.ones(5, 7)
    del changed["module.backbone.body.layer2.1.bn1.weight"]
    status, said = try_weights(changed)
    assert status == 2
    assert "1 missing: backbone.body.layer2.1.bn1.weight" in said
    assert "1 extra: roi_heads.relation.predictor.uni_gate.weight" in said
    assert "post_emb.weight is [5, 7] where the model has [96, 48]" in said


def test_weights_of_another_head_or_of_a_detector_are_refused(try_weights):
    status, said = try_weights(made_up_weights("manifests/narrow_motifs.json"))
    assert status == 2 and "ctx_compress" in said and "rel_compress" in said
    detector = made_up_weights("manifests/narrow_detector.json")
    status, said = try_weights(detector)
    assert status == 2 and "a detector and no relation head" in said


def test_an_effect_is_refused_without_the_means_that_it_needs(tensors, try_weights):
    bare = {name: t for name, t in tensors.items() if "context_layer.untreated" not in name}
    causal = "MODEL__ROI_RELATION_HEAD__CAUSAL__"
    status, said = try_weights(bare)
    assert status == 2 and "untreated_edg_feat" in said
    status, said = try_weights(bare, **{f"{causal}EFFECT_ANALYSIS": False})
    assert status == 2 and "needs the mean features" in said
    assert (
        try_weights(bare, **{f"{causal}EFFECT_ANALYSIS": False, f"{causal}EFFECT_TYPE": "none"})[0]
        == 0
    )


def test_a_checkpoints_anchors_outrank_the_config(tensors, try_weights):
    status, said = try_weights(tensors, MODEL__RPN__ANCHOR_SIZES=(16, 32, 64, 128, 256))
    assert status == 0 and "anchors are not those of" in said


def test_no_weights_are_refused_and_nothing_is_downloaded(recorded_data, tmp_path, capsys):
    assert main(["test", *words(CASE, OUTPUT_DIR=tmp_path)]) == 2
    assert "no trained weights to test" in capsys.readouterr().err


def test_missing_data_says_what_goes_where(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path))
    assert main(["train", *words(CASE, OUTPUT_DIR=tmp_path / "run")]) == 2
    assert str(tmp_path / "vg/VG-SGG-with-attri.h5") in capsys.readouterr().err


def test_a_detector_with_attributes_starts_a_run_without_them(recorded_data, tmp_path):
    whole = made_up_weights("manifests/narrow_motifs_attribute.json")
    detector = {name: tensor for name, tensor in whole.items() if ".relation." not in name}
    torch.save({"model": detector}, tmp_path / "detector.pth")
    run = {"MODEL__PRETRAINED_DETECTOR_CKPT": tmp_path / "detector.pth", "SOLVER__MAX_ITER": 0}
    run |= {"OUTPUT_DIR": tmp_path / "run", "SOLVER__PRE_VAL": False}
    assert main(["train", "--skip-test", *words(CASE, **SMALL, **run)]) == 0
    halves = tiny.saved(tmp_path / "run")["model"]["object_features.mlp.fc7.weight"].chunk(2)
    stored = detector["module.roi_heads.box.feature_extractor.fc7.weight"]
    assert all(torch.equal(half, stored) for half in halves)


def test_relation_features_start_as_copies_of_the_detectors(recorded_data, tmp_path):
    detector = made_up_weights("manifests/narrow_detector.json")
    torch.save({"model": detector, "iteration": 50_000}, tmp_path / "detector.pth")
    run = {
        "MODEL__PRETRAINED_DETECTOR_CKPT": tmp_path / "detector.pth",
        "OUTPUT_DIR": tmp_path / "run",
    }
    steps = {"SOLVER__MAX_ITER": 0, "SOLVER__PRE_VAL": False}
    assert main(["train", "--skip-test", *words(CASE, **SMALL, **run, **steps)]) == 0
    model = tiny.saved(tmp_path / "run")["model"]
    for name in ("detector.box_head.features", "object_features", "union_features"):
        expected = detector["module.roi_heads.box.feature_extractor.fc6.weight"]
        assert torch.equal(model[f"{name}.mlp.fc6.weight"], expected)
    assert model["head.frequency_bias.table"].amax(0)[1:].max() > -1  # counted from the data
    assert torch.equal(
        model["head.context.embed_input.weight"], model["head.context.embed_label.weight"]
    )


def caffe2_blobs(tensors):
    """Return the body of the narrow detector under Detectron's names, and what each should fill."""
    blobs, expected = {"pred_w": 0.0, "conv1_w_momentum": 0.0}, {}
    for name, tensor in tensors.items():
        *path, kind = name.removeprefix("module.backbone.body.").split(".")
        if "backbone.body" not in name or kind.startswith("running"):
            continue
        is_norm = tensor.ndim == 1
        if path[0] == "stem":
            blob = "res_conv1" if is_norm else "conv1"
        else:
            branch = "1" if path[2] == "downsample" else "2" + " abc"[int(path[2][-1])]
            blob = f"res{int(path[0][-1]) + 1}_{path[1]}_branch{branch}"
        blobs[f"{blob}_bn_{'s' if kind == 'weight' else 'b'}" if is_norm else f"{blob}_w"] = (
            tensor.numpy()
        )
        expected[name] = tensor
    return {"blobs": blobs}, expected


def test_a_catalog_backbone_comes_from_the_originals_cache(
    tensors, recorded_data, tmp_path, monkeypatch
):
    content, expected = caffe2_blobs(tensors)
    (tmp_path / "X-101-32x8d.pkl").write_bytes(pickle.dumps(content, 2))
    monkeypatch.setenv("TORCH_MODEL_ZOO", str(tmp_path))
    run = {"OUTPUT_DIR": tmp_path / "run", "SOLVER__MAX_ITER": 0, "SOLVER__PRE_VAL": False}
    assert (
        main(["train", "--skip-test", *words(CASE, MODEL__RELATION_ON=False, **SMALL, **run)]) == 0
    )
    model = {
        f"module.{original_name(n)}": t for n, t in tiny.saved(tmp_path / "run")["model"].items()
    }
    assert all(torch.equal(model[name], tensor) for name, tensor in expected.items())
    assert model["module.backbone.body.layer1.0.bn2.running_var"].eq(1).all()


@pytest.fixture
def custom(recorded_weights, recorded_data, tmp_path, capsys):
    case = CASES["custom_causal_motifs_sum_tde"]
    photos = shutil.copytree(recorded_data / "custom", tmp_path / "photos")

    def run(source=photos, **settings):
        paths = {"TEST__CUSTUM_PATH": source, "DETECTED_SGG_DIR": tmp_path / "out"}
        arguments = words(case, MODEL__WEIGHT=recorded_weights(case), **SMALL, **paths, **settings)
        return main(["test", *arguments]), capsys.readouterr().err

    return photos, run


def test_custom_images_from_a_list_and_from_an_untidy_folder(custom, tmp_path):
    photos, run = custom
    (photos / "notes.txt").write_text("not a photo")
    listed = [str(photos / "b.jpg"), str(photos / "a.jpg")]
    (tmp_path / "list.json").write_text(json.dumps(listed))
    for source, expected in ((tmp_path / "list.json", listed), (photos, listed[::-1])):
        status, said = run(source)
        assert status == 0
        assert (
            json.loads((tmp_path / "out/custom_data_info.json").read_text())["idx_to_files"]
            == expected
        )
    assert "skipped 1 files" in said


def test_custom_images_that_cannot_be_done(custom, tmp_path):
    photos, run = custom
    status, said = run(MODEL__ROI_RELATION_HEAD__USE_GT_BOX=True)
    assert status == 2 and "needs SGDet" in said
    (photos / "broken.jpg").write_bytes(b"<html>")
    status, said = run()
    assert status == 2 and "broken.jpg" in said and not (tmp_path / "out").exists()
