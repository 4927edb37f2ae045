"""MOTChallenge's text files."""

import gzip
from dataclasses import replace

import pytest

import sgg
from sgg.cli.main import main
from sgg.structures.errors import DataError
from sgg.testing import check_format
from tests.formats.samples import mot_results, mot_sequence, save_lines

RESULTS = [
    (0, ("7", "12"), [[4.5, 8, 14.5, 28.25], [30, -8, 40, 12]], [0.75, 0.5]),
    (1, None, [], None),
    (2, ("7",), [[6, 8, 16, 28]], [1]),
]


def facts(graphs):
    return [
        (
            g.frame,
            g.object_ids,
            g.boxes.tolist(),
            None if g.object_scores is None else [*g.object_scores],
        )
        for g in graphs
    ]


def test_results_give_a_graph_for_each_frame_from_0(tmp_path):
    source = sgg.read(path := mot_results(tmp_path))
    assert facts(source) == facts(source.table()) == RESULTS
    first, *_ = source
    assert (first.id, first.video, first.time, first.image) == ("walk/000000", "walk", None, None)
    assert first.to_dict()["objects"][0]["label"] == "person"
    check_format("mot", path)


def with_header(header):
    return lambda text: f"{header}\n{text}"


RESAVINGS = {
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
    "spaces": lambda text: text.replace(",", "  "),
    "commas and spaces": lambda text: text.replace(",", ", "),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "quotes": lambda text: "\n".join('"' + row.replace(",", '","') + '"' for row in text.split()),
    "savetxt": lambda text: "\n".join(
        " ".join(f"{float(cell):.18e}" for cell in row.split(",")) for row in text.split()
    ),
    "seven columns": lambda text: text.replace(",-1,-1,-1", ""),
    "a tracker's own classes": lambda text: text.replace(",-1,-1,-1", ",2,0"),
    "official header": with_header("frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z"),
    "title and header": with_header("Results\n# Frame,Track ID,x,y,w,h,score,a,b,c"),
    "title": with_header("Tracks of Monday\nsep=,"),
    "comment": with_header("# made by a tracker, version 2"),
}


@pytest.mark.parametrize("name", RESAVINGS)
def test_files_read_the_same_however_they_were_saved(name, tmp_path):
    path = mot_results(tmp_path)
    text = path.read_text("utf-8").strip() + "\n"
    path.write_bytes(RESAVINGS[name](text).encode())
    assert facts(sgg.read(path)) == RESULTS


def test_a_header_gives_the_order_of_the_columns(tmp_path):
    path = save_lines(tmp_path / "a.csv", ["id,frame,w,h,x,y,top,left", "5,1,10,20,7,7,2,1"])
    assert facts(sgg.read(path)) == [(0, ("5",), [[1, 2, 11, 22]], None)]
    save_lines(path, ["# frame,id,x1,y1,x2,y2", "1,5,1,2,11,22"])
    with pytest.raises(DataError, match=r"line 1: is a header that does not name .* width"):
        list(sgg.read(path))


def test_a_sequence_has_photos_times_and_ignored_regions(tmp_path):
    mot_sequence(tmp_path / "MOT17-02")
    graphs = list(sgg.read(tmp_path / "MOT17-02"))
    assert [(g.time, len(g.boxes)) for g in graphs] == [(0, 1), (0.2, 0), (0.4, 1), (0.6, 0)]
    first = graphs[0]
    assert (first.video, first.width, first.height) == ("MOT17-02", 64, 48)
    assert first.object_scores is None
    assert first.crowds == [{"label": "static person", "box": (30, 8, 40, 28), "id": "2"}]


def test_photos_count_from_1(tmp_path):
    (tmp_path / "images").mkdir()
    assert next(iter(sgg.read(mot_sequence(tmp_path)))).image == tmp_path / "images/000001.jpg"


def test_a_folder_holds_several_videos(tmp_path, caplog):
    for name in "ab":
        mot_sequence(tmp_path / "train" / name)
    assert [graph.video for graph in sgg.read(tmp_path / "train")] == [*"aaaabbbb"]
    mot_results(tmp_path / "results")
    (tmp_path / "results/nobody.txt").touch()
    assert facts(sgg.read(tmp_path / "results")) == [(0, None, [], None), *RESULTS]
    assert "nobody.txt: line 1: has no rows" in caplog.text
    (tmp_path / "results/notes.txt").write_text("Run on Monday.")
    with pytest.raises(DataError, match=r"notes\.txt: has no rows"):
        list(sgg.read(tmp_path / "results"))


def test_other_classes_are_ignored_unless_a_file_names_them(tmp_path, caplog):
    path = save_lines(tmp_path / "gt.txt", ["1,1,0,0,9,9,1,1,1", "1,2,0,0,9,9,1,2,1"])
    assert [[*graph.labels] for graph in sgg.read(path)] == [["person"]]
    assert "line 2: class is 2" in caplog.text and "labels.txt" in caplog.text
    save_lines(tmp_path / "labels.txt", ["cow", "calf"])
    assert [[*graph.labels] for graph in sgg.read(path)] == [["cow", "calf"]]


def test_detections_have_no_ids_and_their_confidences_keep_their_order(tmp_path):
    path = save_lines(tmp_path / "det.txt", [f"1,-1,0,0,9,9,{score}" for score in (3.5, -0.5, 0)])
    source = sgg.read(path)
    assert facts(source) == [(0, None, [[0, 0, 9, 9]] * 3, [1, 0, 0.125])]
    assert source.counts == {"confidences scaled from -0.5 to 3.5 into 0 to 1": 3}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,1,0,0,9,9,1", "line 2: frame is 0, but frames count from 1"),
        ("1,1,5,5,9,9,1", "line 2: frame 1 has the id 1 on line 1 too"),
        ("2,1.5,0,0,9,9,1", "line 2: id is 1.5. Give a whole number"),
        ("2,1,0,nan,9,9,1", "line 2: top is 'nan'"),
        ("2,1,0,0,1e999,9,1", "line 2: width is 1e999"),
        ("2,1,0,0,9,9", "line 2: confidence is empty"),
        ("2,1,0,5,0,9,9,1", "line 2: has 8 cells"),
        ("1700000000,1,0,0,9,9,1", "the limit is 1,000,000 without one"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(row, cause, tmp_path):
    with pytest.raises(DataError, match=f"gt.txt: .*{cause}"):
        list(sgg.read(save_lines(tmp_path / "gt.txt", ["1,1,0,0,9,9,1", row])))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["[Sequence]", "seqLength=2"], "line 2: frame is 3, but seqLength"),
        (["[Sequence]", "frameRate=0"], r"seqinfo\.ini: .*framerate"),
        (["frameRate=5"], r"seqinfo\.ini: .*no section headers"),
    ],
)
def test_a_bad_seqinfo_is_refused(lines, cause, tmp_path):
    path = mot_sequence(tmp_path)
    save_lines(tmp_path / "seqinfo.ini", lines)
    with pytest.raises(DataError, match=cause):
        list(sgg.read(path))


def test_a_round_trip_through_a_graph_file_gives_the_same_rows(tmp_path):
    def there_and_back(path, name):
        assert main(["data", "convert", str(path), str(tmp_path / "graphs.jsonl")]) == 0
        assert main(["data", "convert", str(tmp_path / "graphs.jsonl"), str(tmp_path / name)]) == 0
        return (tmp_path / name).read_bytes()

    results = mot_results(tmp_path)
    assert there_and_back(results, "back.txt").split() == results.read_bytes().split()
    assert gzip.decompress(there_and_back(mot_sequence(tmp_path), "gt.txt.gz")).split() == [
        *(b"1,1,4,8,10,20,1,1,-1", b"1,2,30,8,10,20,0,7,-1", b"3,1,6,8,10,20,1,1,-1")
    ]


def test_writing_numbers_the_tracks_and_names_what_is_lost(tmp_path, caplog):
    graph = sgg.SceneGraph(
        **{"id": "a", "frame": 4, "object_ids": ["cup a", "01", None], "labels": ["cup", *"xy"]},
        **{"boxes": [[0.1, 0, 100.4, 10]] * 3, "pairs": [[0, 1]], "predicates": ["on"]},
    )
    sgg.write(path := tmp_path / "out.txt", [graph], to="mot")
    rows = [f"5,{track},0.1,0,100.3,10,1,-1,-1,-1" for track in (1, 2, -1)]
    assert path.read_text("utf-8").split() == rows
    assert "numbered from 1" in caplog.text and "relations (1), labels (3)" in caplog.text
    for other, cause in (
        (replace(graph, frame=None), "has no frame"),
        (replace(graph, video="b"), "second video"),
        (graph, "its frame is 4"),
    ):
        with pytest.raises(DataError, match=cause):
            sgg.write(path, [graph, other], to="mot")
    assert path.read_text("utf-8").split() == rows
