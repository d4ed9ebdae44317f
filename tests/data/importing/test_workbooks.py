"""A workbook is read as it is shown, or refused."""

import datetime
import io
import zipfile

import openpyxl
import pytest

from tests.data.importing.files import NAMED, pairs

MARCH = datetime.datetime(2024, 3, 1, 14, 5)
SHOWN = [
    (0.15, "0%", "15%"),
    (0.12345, "0.00%", "12.35%"),
    (15, '0"%"', "15%"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (-1234.5, "$#,##0.00", "-$1,234.50"),
    (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
    (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"_);_(@_)', "$-"),
    (9.5, "0.0#\\ [$€-407]", "9.5 €"),
    (1250000, '0.0,,"M"', "1.3M"),
    (501, "00000", "00501"),
    (5551234, "000-0000", "555-1234"),
    (99999, "0.00E+00", "1.00E+05"),
    ("7", '@" kg"', "7 kg"),
    (MARCH, "mmm-yy", "Mar-24"),
    (MARCH, "h:mm AM/PM", "2:05 PM"),
    (MARCH, "dd/mm/yyyy", "2024-03-01"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
]


def saved(rows, merged=(), formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    for number, format in enumerate(formats, 2):
        book.active[f"B{number}"].number_format = format
    book.save(sink := io.BytesIO())
    return sink.getvalue()


def test_values_are_read_as_they_are_shown(imported):
    rows = [("q", "a"), *((format, value) for value, format, _ in SHOWN)]
    book = saved(rows, formats=[format for _, format, _ in SHOWN])
    assert pairs(imported("a.xlsx", book, *NAMED)) == [(format, shown) for _, format, shown in SHOWN]


@pytest.mark.parametrize("format", ["# ?/?", "[<1]0%;0", "[DBNum1]0"])
def test_a_format_that_cannot_be_applied_is_refused_only_where_it_is_used(run, imported, format):
    book = saved([("q", "a"), ("Half?", 0.5)], formats=[format])
    assert "--no-cell-formats" in run("a.xlsx", book, *NAMED).refusal()
    assert pairs(imported("a.xlsx", book, *NAMED, "--no-cell-formats")) == [("Half?", "0.5")]
    assert imported("a.xlsx", book, "--text", "q")[0]["text"] == "Half?"


def test_a_merged_cell_is_in_each_of_its_rows(imported):
    rows = [("q", "a"), ("oak", "tree"), ("elm", None), ("cod", "fish"), (None, None), ("ant", "bug")]
    book = saved(rows, ["B2:B3", "A4:A5", "B4:B5"])
    assert pairs(imported("a.xlsx", book, *NAMED)) == [
        ("oak", "tree"),
        ("elm", "tree"),
        ("cod", "fish"),
        ("ant", "bug"),
    ]


def test_cells_that_are_merged_across_columns(run, imported):
    wide = saved([("q", None, "a"), ("oak", None, "tree")], ["A1:B1", "A2:B2"])
    assert pairs(imported("a.xlsx", wide, *NAMED)) == [("oak", "tree")]
    assert "A2:B2 are merged" in run("a.xlsx", saved([("q", "a"), ("Trees", None)], ["A2:B2"]), *NAMED).refusal()
    tall = saved([("q", "Answers", None), (None, "a", "b"), ("oak", "tree", "x")], ["A1:A2", "B1:C1"])
    assert "--header-line 2" in run("a.xlsx", tall, *NAMED).refusal()
    assert pairs(imported("a.xlsx", tall, *NAMED, "--header-line", 2)) == [("oak", "tree")]


@pytest.mark.parametrize(
    ("start", "piece", "times", "end", "cause"),
    [
        ("<row>", "<c/>", 2_000_000, "</row>", "empty cells"),
        ("", "<row>" + "<c><v></v></c>" * 1000 + "</row>", 300, "", "empty cells"),
        ("", '<row><c r="XFD3"/></row>', 2000, "", "empty cells"),
        ('<row><c t="inlineStr"><is><t>', "x", 2**25, "</t></is></c></row>", "a cell or a row"),
    ],
    ids=["one row", "many rows", "far cells", "huge cell"],
)
def test_a_small_file_that_unfolds_is_refused(run, start, piece, times, end, cause):
    book, added = zipfile.ZipFile(io.BytesIO(saved([("q", "a"), (1, 2)]))), start + piece * times + end
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as changed:
        for name in book.namelist():
            changed.writestr(name, book.read(name).replace(b"</sheetData>", f"{added}</sheetData>".encode()))
    assert cause in run("a.xlsx", sink.getvalue(), *NAMED).refusal()
