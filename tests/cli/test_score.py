import csv
import gzip
import json
import subprocess
import sys

import pytest

import sgg
from sgg.cli.main import main
from sgg.formats.builtin.vg150 import Vg150
from tests.evaluation.scenes import (
    HAT,
    HORSE,
    MAN,
    REFERENCE,
    VOCABULARY,
    graph,
    line,
    rider,
    write_lines,
)

TRUTH = [rider(str(number), (0, "riding", 1), (0, "has", 2)) for number in (1, 2, 3)]
GOOD = [rider(str(number), (0, "riding", 1, 0.9), (0, "on", 2, 0.5)) for number in (3, 1, 2)]
ON_REFERENCE = [str(REFERENCE / "truth.jsonl"), str(REFERENCE / "sgdet.jsonl"), "--protocol=sgdet"]
ON_REFERENCE += ["--vocabulary", "vg150", "--train", str(REFERENCE / "train.jsonl")]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Returns the status, standard output and standard error of scoring lines or raw bytes."""
    monkeypatch.chdir(tmp_path)
    names = {"objects": VOCABULARY.objects, "predicates": VOCABULARY.predicates}
    (tmp_path / "names.json").write_text(json.dumps(names))

    def score(predictions, *options, truth=TRUTH, protocol="sgdet"):
        write_lines(tmp_path / "truth.jsonl", truth)
        if isinstance(predictions, bytes):
            (tmp_path / "model.jsonl").write_bytes(predictions)
        else:
            write_lines(tmp_path / "model.jsonl", predictions)
        status = main(["score", "truth.jsonl", "model.jsonl", "--protocol", protocol, *options])
        return status, *capsys.readouterr()

    return score


def as_bytes(records, ending="\n"):
    return "".join(json.dumps(record) + ending for record in records).encode()


@pytest.mark.parametrize(
    "content",
    [
        as_bytes(GOOD),
        b"\xef\xbb\xbf" + as_bytes(GOOD, "\r\n"),
        b"\n" + as_bytes(GOOD, "\n \n").strip(),
        gzip.compress(as_bytes(GOOD)),
        as_bytes({**record, "id": int(record["id"])} for record in GOOD),
        as_bytes(GOOD).replace(b'"score": 0.5', b'"Score": "0.5", "logit": -1'),
        as_bytes(GOOD).replace(b'"riding", "object": 1, "score": 0.9', b'" riding ", "object": 1'),
        json.dumps(GOOD, indent=2).encode(),
    ],
    ids=["clean", "bom-crlf", "blank-lines", "gzip", "integer-ids", "loose-keys", "typed", "list"],
)
def test_ordinary_files_read_like_clean_ones(run, content):
    status, out, err = run(content, "--json", "--k", "1", "--vocabulary", "names.json")
    assert (status, json.loads(out)["R@1"]) == (0, 0.5)
    assert "warning" not in err


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (rider("4"), "truth.jsonl has no image with this id"),
        (rider("photos/2.jpg"), "Did you mean '2'?"),
        (rider("3"), "line 1 has the same id"),
        (rider(" "), "the id is empty"),
        (rider("2", (0, "on", 3)), "object is 3, but the image has 3 objects"),
        (rider("2", (-1, "on", 0)), "subject is -1"),
        (rider("2", (10**30, "on", 0)), "subject"),
        (rider("2", (0, "on", 1, float("nan"))), "NaN"),
        (rider("2", (0, "on", 1, 7.5)), "score"),
        (rider("2", (0, "", 1)), "predicate is empty"),
        (rider("2", (0, "rides", 1)), "the predicate 'rides' is not in the vocabulary"),
        (line("2", [("hors", HORSE)], []), "the label 'hors' is not in the vocabulary. Did you"),
        (line("2", [("hat", [0, 0, 1e39, 5])], []), "four finite numbers"),
        ('{"id": "2", "objects": [{"label": "ma', "cut short"),
    ],
)
def test_bad_input_is_named_with_its_file_and_line(run, last, cause):
    text = last if isinstance(last, str) else json.dumps(last)
    content = as_bytes(GOOD[:2]) + b"\n" + text.encode()
    status, out, err = run(content, "--vocabulary", "names.json")
    assert (status, out) == (2, "")
    assert "model.jsonl: line 4" in err and cause in err


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        ([], "truth.jsonl: has no images"),
        ([rider("1")], "truth.jsonl: has no relations"),
        ([*TRUTH, TRUTH[1]], "truth.jsonl: line 4, image 2: the id is repeated: line 2"),
        ([rider("1", (0, "under", 1))], "truth.jsonl: line 1, image 1, relation 0: the predicate"),
    ],
)
def test_a_bad_truth_is_refused(run, truth, message):
    status, _, err = run([], "--vocabulary", "names.json", truth=truth)
    assert status == 2 and message in err


def test_a_missing_prediction_counts_as_zero_and_is_told(run):
    status, out, err = run(GOOD[:1])
    assert "warning: model.jsonl: has no prediction for 2 of the 3 images" in err
    assert status == 0 and "16.67" in out and "vg150 rules" in out
    assert "Images with no prediction, which count as zero: 2." in out
    assert json.loads(run([], "--json")[1])["R@100"] == 0


def test_without_a_vocabulary_a_name_that_the_ground_truth_lacks_is_a_warning(run, tmp_path):
    status, out, err = run(GOOD, "--json")
    assert "warning: model.jsonl: line 1, image 3, relation 1: the predicate 'on' never" in err
    assert (status, json.loads(out)["per_predicate"]["mR@50"]) == (0, {"has": 0, "riding": 1})
    train = write_lines(tmp_path / "train.jsonl", [rider("9", (2, "on", 0), (0, "has", 2))])
    assert "warning" not in run(GOOD, "--train", train)[2]


@pytest.mark.parametrize("options", [[], ["--vocabulary", "names.json"]])
def test_another_letter_case_is_named(run, options):
    status, _, err = run(as_bytes(GOOD).replace(b'"man"', b'"Man"'), *options)
    assert status == 0
    assert "model.jsonl: line 1, image 3, object 0: the label 'Man'" in err
    assert "letter case" in err and "Did you mean 'man'?" in err


def test_predcls_boxes_that_are_not_the_ground_truths_are_named(run):
    reordered = line("2", [("horse", HORSE), ("man", MAN), ("hat", HAT)], [(1, "riding", 0)])
    err = run([TRUTH[0], reordered], protocol="predcls")[2]
    assert "model.jsonl: line 2, image 2: the boxes are not the ground truth's" in err

    truth = [rider("1", (0, "riding", 1), width=300, height=400)]
    clipped = line(
        "1", [("man", [10.4, 20, 109, 219]), ("horse", [200, 100, 299, 299]), ("hat", HAT)], []
    )
    assert run([clipped], protocol="predcls", truth=truth)[2] == ""


def test_zero_shot_triplets_are_derived_or_listed(run, tmp_path):
    def zero_shot(*options):
        _, out, err = run(GOOD, "--json", "--vocabulary", "names.json", *options)
        return json.loads(out).get("zR@50"), err

    train = write_lines(tmp_path / "train.jsonl", [rider("9", (0, "has", 2), (1, "riding", 0))])
    (tmp_path / "list.json").write_text("[[1, 3, 3]]")
    recall, told = zero_shot("--train", train)
    assert recall == 1 and "derived" in told
    recall, told = zero_shot("--train", train, "--zero-shot", "list.json")
    assert recall == 0 and "fixed list of 1 in list.json" in told
    recall, told = zero_shot("--train", "truth.jsonl")
    assert recall is None and "not available" in told


def test_a_training_set_in_other_names_is_named(run, tmp_path):
    train = write_lines(tmp_path / "train.jsonl", [rider("9", (0, "RIDING", 1))])
    assert "every relation is zero-shot" in run(TRUTH, "--train", train)[2]


def test_the_vg150_files_by_path_or_catalog_name(tmp_path, monkeypatch, capsys):
    size = {"width": 1024, "height": 512}
    seen = [graph(rider(name, (0, "has", 2), **size)) for name in "89"]
    splits = {"train": seen, "test": [graph({**record, **size}) for record in TRUTH]}
    Vg150().write(tmp_path / "vg", splits, VOCABULARY)
    monkeypatch.setenv("SGG_DATA_DIR", str(tmp_path))
    path, name = (
        str(tmp_path / "vg/VG-SGG-with-attri.h5"),
        "VG_stanford_filtered_with_attribute_test",
    )
    common = [write_lines(tmp_path / "model.jsonl", GOOD), "--protocol=sgdet", "--json"]

    def figures(data, *options):
        assert main(["score", data, *common, "--val-images=1", *options]) == 0
        scores = json.loads(capsys.readouterr().out)
        return scores["R@50"], scores["mR@50"], scores.get("zR@50")

    assert figures(path, "--split=test", "--train", path) == (0.5, 0.25, 1)
    assert figures(name) == (0.5, 0.25, None)
    (tmp_path / "vg/zeroshot_triplet.pytorch").write_text("[[1, 3, 3]]")
    assert figures(name) == (0.5, 0.25, 0)
    assert main(["score", path, *common]) == 2 and "--split" in capsys.readouterr().err


def test_detection_alone(run):
    out = run(GOOD[:2], "--json", protocol="detection")[1]
    assert [key for key in json.loads(out) if "@" in key] == []
    assert json.loads(out)["mAP50"] == pytest.approx(67 / 101)
    assert "66.34" in run(GOOD[:2], protocol="detection")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--k", "0"], "K is [0]"),
        (["--iou", "50"], "IoU threshold is 50"),
        (["--metrics", "mr"], "no metric 'mr'"),
        (["--report", "truth.jsonl"], "End its name in .html"),
        (["--format", "original", "--rules", "vrd"], "Use --rules vg150"),
        (["--json", "--table", "misses"], "--format csv"),
        (["--test-size", "600", "0"], "test size"),
    ],
)
def test_bad_options(run, options, message):
    status, _, err = run(GOOD, *options)
    assert status == 2 and message in err


@pytest.mark.parametrize("rules", ["vg150", "strict", "vrd", "openimages"])
def test_every_output_names_its_rules(rules, capsys):
    styles = [["--format", style] for style in ("text", "markdown", "csv", "latex")]
    tables = [["--table", name] for name in ("predicates", "groups", "misses", "confusions")]
    for options in (["--json"], *(a + b for a, b in zip(styles, tables, strict=True)), styles[3]):
        assert main(["score", *ON_REFERENCE, "--rules", rules, *options]) == 0
        assert rules in capsys.readouterr().out


def test_the_csv_holds_the_chosen_metrics_exactly(capsys):
    main(
        ["score", *ON_REFERENCE, "--format=csv", "--k", "7,100", "1000", "--metrics", "R", "mAP50"]
    )
    [row] = csv.DictReader(capsys.readouterr().out.splitlines())
    scores = sgg.score(*ON_REFERENCE[:2], "sgdet", ks=[7, 100, 1000])
    assert list(row) == ["model", "R@7", "R@100", "R@1000", "mAP50", "protocol", "rules"]
    assert float(row["R@7"]) == scores["R@7"] < scores["R@100"] < float(row["R@1000"])


def test_scoring_graph_files_does_not_import_torch():
    program = (
        "import sys, sgg; from sgg.cli.main import main; assert main(sys.argv[1:]) == 0; "
        "sgg.score(sgg.read(sys.argv[2]), sgg.read(sys.argv[3]), protocol='sgdet'); "
        "assert not {'torch', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, "score", *ON_REFERENCE], check=True)


def test_the_option_that_an_ambiguous_truth_asks_for_is_there(tmp_path, capsys):
    truth = tmp_path / "truth.csv"
    truth.write_text(
        "image;subject;subject_box;predicate;object;object_x1;object_y1;object_x2;object_y2\n"
        "1;man;10 20 109 219;riding;horse;200,000;100;399;299\n"
    )
    command = ["score", str(truth), write_lines(tmp_path / "p.jsonl", GOOD[1:2]), "--json"]
    assert main([*command, "--protocol=sgdet"]) == 2
    assert "Give --decimal ," in capsys.readouterr().err
    assert main([*command, "--protocol=sgdet", "--decimal", ","]) == 0
    assert json.loads(capsys.readouterr().out)["R@20"] == 1


def test_predcls_predictions_without_objects_are_told_to_list_them(run):
    status, _, errors = run([line("1", [], [(0, "riding", 1)])], protocol="predcls")
    assert status == 2 and "List its objects, even for PredCls." in errors


OWN_WORDS = [
    line(
        str(n),
        [("person", MAN), ("horse", HORSE), ("hat", HAT)],
        [(0, "rides", 1, 0.9), (0, "has", 2, 0.5)],
    )
    for n in (1, 2, 3)
]
CLOSED = ("--json", "--k", "2", "--vocabulary", "names.json")


def test_predicted_names_can_be_renamed_or_counted_as_wrong(run, tmp_path):
    status, _, err = run(OWN_WORDS, *CLOSED)
    assert status == 2 and "--rename" in err and "--unknown-names wrong" in err
    status, out, err = run(OWN_WORDS, *CLOSED, "--rename", "person=man", "--unknown-names", "wrong")
    assert (status, json.loads(out)["R@2"]) == (0, 0.5)
    assert "'rides' is not in the vocabulary, and counts as wrong" in err
    (tmp_path / "map.json").write_text('{"rides": "riding", "riding": "on"}')
    status, out, err = run(OWN_WORDS, *CLOSED, "--rename", "person=man", "--rename", "map.json")
    assert (status, json.loads(out)["R@2"]) == (0, 1)
    assert "never predicts 'riding'" in err


def test_python_and_compare_rename_too(run, capsys):
    run(OWN_WORDS)
    options = {"rename": {"person": "man"}, "unknown_names": "wrong", "vocabulary": VOCABULARY}
    for predictions in ("model.jsonl", map(graph, OWN_WORDS)):
        assert sgg.score("truth.jsonl", predictions, "sgdet", **options)["R@20"] == 0.5
    words = ["compare", "truth.jsonl", "truth.jsonl", "model.jsonl", "--protocol", "sgdet", *CLOSED]
    assert main([*words, "--rename", "person=man", "--unknown-names", "wrong"]) == 0
    models = json.loads(capsys.readouterr().out)["models"]
    assert [scores["R@2"] for scores in models.values()] == [1, 0.5]


@pytest.mark.parametrize(("of_truth", "of_model"), [("cp1252", "utf-8"), ("utf-8", "utf-16")])
def test_predictions_have_an_encoding_of_their_own(of_truth, of_model, tmp_path, capsys):
    text = json.dumps(rider("1", (0, "près de", 1, 0.9)), ensure_ascii=False)
    truth, model = tmp_path / "truth.jsonl", tmp_path / "model.jsonl"
    truth.write_text(text, of_truth)
    model.write_text(text, of_model)
    words = ["score", str(truth), str(model), "--protocol=sgdet", "--json", "--encoding", of_truth]
    main(words)
    assert "--pred-encoding" in capsys.readouterr().err
    assert main([*words, "--pred-encoding", of_model]) == 0
    assert json.loads(capsys.readouterr().out)["R@20"] == 1
    source = sgg.read(truth, encoding=of_truth)
    assert sgg.score(source, model, "sgdet", pred_encoding=of_model)["R@20"] == 1
