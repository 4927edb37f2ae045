import pytest

import sgg
from sgg.formats.spreadsheet import parse_number
from sgg.structures.errors import DataError
from tests.formats import samples
from tests.formats.samples import CSV_HEADER, expected_facts, facts, save_lines, write_sample


def each_cell(change, separator=","):
    return lambda lines: [separator.join(map(change, line.split(","))) for line in lines]


TYPINGS = {
    "semicolons and decimal commas": each_cell(lambda cell: cell.replace(".", ","), ";"),
    "quoted decimal commas": each_cell(lambda cell: f'"{cell.replace(".", ",")}"'),
    "tabs": each_cell(str, "\t"),
    "stray spaces": each_cell(lambda cell: f" {cell}\u00a0"),
    "title": lambda lines: ["sep=,", "Kites; a subject, an object", ",,,", *lines],
    "empty rows": lambda lines: [lines[0], "", ",,,", *lines[1:], "   "],
    "headings as words": lambda lines: [lines[0].replace("_", " ").upper(), *lines[1:]],
    "header repeated": lambda lines: [*lines[:2], lines[0], *lines[2:]],
    "columns reversed": lambda lines: [",".join(line.split(",")[::-1]) for line in lines],
    "more columns": lambda lines: [f"{lines[0]},Notes,", *(f"{line},ok," for line in lines[1:])],
    "one capital": lambda lines: [lines[0], lines[1].replace("child", "Child"), *lines[2:]],
}


@pytest.mark.parametrize("typing", TYPINGS)
@pytest.mark.parametrize("writer", [samples.csv, samples.open_images])
def test_a_sheet_reads_the_same_however_it_was_typed(writer, typing, tmp_path):
    path = write_sample(writer, tmp_path)
    save_lines(path, TYPINGS[typing](path.read_text("utf-8").splitlines()))
    assert facts(sgg.read(path)) == expected_facts()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Photo,Subject,Relation,Object,sx,sy,sw,sh,ox,oy,ow,oh", "a.jpg,a,on,b,1,2,2,2,5,6,2,2.5"),
        (
            "file,subject,subject box,predicate,object,object box",
            'a.jpg,a,"[1, 2, 3, 4]",on,b,5 6 7 8.5',
        ),
        ("path;subject;subject_box;predicate;object;object_box", "a.jpg;a;1,2,3,4;on;b;5 6 7 8,5"),
    ],
)
def test_other_headings_for_boxes(header, row, tmp_path):
    (graph,) = sgg.read(save_lines(tmp_path / "t.csv", [header, row]))
    assert (graph.id, graph.image) == ("a.jpg", tmp_path / "a.jpg")
    assert graph.boxes.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8.5]]


def test_a_row_may_hold_an_object_or_a_photo_alone(tmp_path):
    lines = [CSV_HEADER.replace("image_id", "image"), r"day\a.jpg,cat,1,2,3,4", "b.jpg"]
    graphs = sgg.read(save_lines(tmp_path / "t.csv", lines))
    assert {graph.id: len(graph.boxes) for graph in graphs} == {"day/a.jpg": 1, "b.jpg": 0}


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        *(("12,5", None, 12.5), ("0,125", ".", 0.125), ("1e2", None, 100), ("−３．５", None, -3.5)),
        *(("1,234", ",", 1.234), ("1,234", ".", 1234), ("1.234", ",", 1234), ("1.234", ".", 1.234)),
        *(("1.234,5", None, 1234.5), ("1,234.5", None, 1234.5), ("1\u00a0234,5", None, 1234.5)),
    ],
)
def test_numbers(cell, decimal, value):
    assert parse_number(cell, decimal) == value


def test_an_ambiguous_number_is_settled_by_its_neighbours_or_the_option(tmp_path):
    lines = [CSV_HEADER.replace(",", ";"), "1;a;0;0;1.234;9;on;b;0;0;5;5"]
    path = save_lines(tmp_path / "t.csv", lines)
    with pytest.raises(DataError, match=r"line 2, image 1: subject_x2 is 1\.234.*--decimal"):
        list(sgg.read(path))
    assert next(iter(sgg.read(path, decimal="."))).boxes[0, 2] == pytest.approx(1.234)
    save_lines(path, [lines[0], f"{lines[1]},5"])
    assert next(iter(sgg.read(path))).boxes[0, 2] == 1234


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,a,0,0,nan,9,on,b,0,0,5,5", "subject_x2 is 'nan'"),
        ("1,a,0,0,,9,on,b,0,0,5,5", "subject_x2 is empty"),
        ("1,a,0,0,1,5,9,on,b,0,0,5,5", "has 13 cells under 12 headings"),
        ("1,a,0,0,5,9,,b,0,0,5,5", "part of a triplet"),
        (",a,0,0,5,9,on,b,0,0,5,5", "names no image"),
        ("checked by Ana", "neither a triplet nor a photo's name"),
        ('1,a,0,0,5,9,on,"b,0,0,5,5', "swallows the rows below"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, cause, tmp_path):
    lines = ["A title", CSV_HEADER, "", row, "2,a,0,0,5,9,on,b,0,0,5,5"]
    with pytest.raises(DataError, match=f"line 4.*{cause}"):
        list(sgg.read(save_lines(tmp_path / "t.csv", lines)))


def test_a_missing_column_is_named(tmp_path):
    path = save_lines(tmp_path / "t.csv", [CSV_HEADER.replace("object_y2", "depth")])
    with pytest.raises(DataError, match="line 1: has no column object_y2"):
        list(sgg.read(path))


def test_open_images_attributes_and_missing_photos(tmp_path):
    path = samples.open_images(tmp_path)
    header = path.read_text("utf-8").splitlines()[0]
    save_lines(path, [header, "f0,/m/00,/m/0red,0,.5,.5,1,0,.5,.5,1,is"])
    with pytest.raises(DataError, match=r"image f0: its size must come from its photo.*--images"):
        list(sgg.read(path))
    save_lines(tmp_path / "attributes-description.csv", ["/m/0red,Red"])
    (graph,) = sgg.read(path, assumed_size=(10, 20))
    assert (graph.boxes.tolist(), graph.attributes) == ([[0, 10, 5, 20]], (("Red",),))
    assert not len(graph.pairs)
