import csv

from sgg.evaluation.reporting.render import Table, as_csv, as_latex, as_markdown, as_text

ROWS = [["=a|b_<i>", 1200, 0.12345], ["[007] & 5%\\\n", 3, -0.5]]
TABLE = Table("95% sure", ["name", "n", "wmAP_rel"], ROWS, "sgdet", "vrd")


def test_text_shows_percent_and_keeps_a_row_on_a_line():
    lines = as_text(TABLE).splitlines()
    assert lines[0] == "95% sure (sgdet, vrd rules, in percent)"
    assert lines[3].split() == ["=a|b_<i>", "1,200", "12.35"] and len(lines) == 5


def test_markdown_escapes_names():
    assert r"| =a\|b\_\<i\> " in as_markdown(TABLE)


def test_latex_escapes_names_and_caption():
    text = as_latex(TABLE)
    assert r"\caption{95\% sure" in text and r"wmAP\_rel" in text and "{lrr}" in text
    assert r"=a\textbar{}b\_\textless{}i\textgreater{}" in text
    assert r"{[}007] \& 5\%\textbackslash{}" in text


def test_latex_spells_greek_and_signs_and_cuts_what_no_page_holds():
    rows = [[f"τ --x{n}", 1, -0.5] for n in range(41)]
    text = as_latex(Table("Long", TABLE.header, rows, "sgdet", "vrd"))
    first, second = text.split("continued")
    assert (first.count(r"$\tau$ -{}-x"), second.count(r"$\tau$ -{}-x")) == (40, 1)
    assert "$-$50.00" in second and r"wmAP\_rel" in second and r"\resizebox{" in second


def test_csv_keeps_fractions_and_starts_no_formula():
    assert list(csv.reader(as_csv(TABLE).splitlines(keepends=True))) == [
        ["name", "n", "wmAP_rel", "protocol", "rules"],
        ["'=a|b_<i>", "1200", "0.12345", "sgdet", "vrd"],
        [ROWS[1][0], "3", "-0.5", "sgdet", "vrd"],
    ]
