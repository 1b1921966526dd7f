"""`read_sheet`, and `write_csv`, which escapes text that a spreadsheet would convert."""

import csv
import zipfile
from datetime import date, datetime

import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from anvil import InputError
from anvil.sources.csv_writer import write_csv
from anvil.sources.sheets import read_sheet
from tests.support.inputs import write_input_file

FIELDS = {"id": ["Issue key"], "title": ["Summary"], "days": [], "due": []}
VALID_CSV = 'id,title,days,due\n007,"Import, ""fast""",1.5,2026-11-14\n12,Café,1200.25,2026-12-01\n'
EXPECTED_ROWS = [
    ("007", 'Import, "fast"', 1.5, date(2026, 11, 14)),
    ("12", "Café", 1200.25, date(2026, 12, 1)),
]


def read_rows(table, **columns):
    sheet = read_sheet(table, FIELDS, ["id"], columns)
    return [
        (row.get_text("id"), row.get_text("title"), row.get_number("days"), row.get_date("due"))
        for row in sheet
    ]


def write_workbook(**sheets):
    workbook_file = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook_file.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook_file.save("t.xlsx")
    return "t.xlsx"


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        "Tasks, as of Monday\n\n" + VALID_CSV.replace("\n", "\n,,,\n\n") + "Total,,1201.75,\n",
        VALID_CSV.replace("id,title,days", " ISSUE_KEY , summary ,Days"),
        'sep=;\nid;title;days;due\n007;"Import, ""fast""";1,5;14.11.2026\n12;Café;1.200,25;01.12.2026\n',
        'id\ttitle\tdays\tdue\n007\tImport, "fast"\t1.5\t11/14/2026\n12\tCafé\t1,200.25\t12/1/2026\n',
        VALID_CSV.replace("2026-11-14", "14/Nov/26 9:00 AM").replace("2026-12-01", "46357"),
    ],
)
def test_csv_dialects_give_the_same_rows(text):
    assert read_rows(write_input_file("t.CSV", text)) == EXPECTED_ROWS


def test_workbooks_and_frames_give_the_same_rows_as_csv():
    typed = [
        ["007", EXPECTED_ROWS[0][1], 1.5, datetime(2026, 11, 14)],
        [12, "Café", 1200.25, date(2026, 12, 1)],
    ]
    assert (
        read_rows(write_workbook(About=[["Read me"]], Tasks=[["Our tasks"], [], list(FIELDS), *typed]))
        == EXPECTED_ROWS
    )
    frame = pl.DataFrame(EXPECTED_ROWS, schema=list(FIELDS), orient="row")
    for form in (frame, frame.lazy(), frame.to_pandas(), frame.to_pandas().set_index("id")):
        assert read_rows(form) == EXPECTED_ROWS


def test_ods_workbook_is_read():
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = (map(cell.format, row) for row in (["id", "title"], ["007", "Café"]))
    table = "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
    with zipfile.ZipFile("t.ods", "w") as workbook_file:
        workbook_file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        workbook_file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        workbook_file.writestr("content.xml", f'<table:table table:name="Tasks">{table}</table:table>')
    assert read_rows("t.ods") == [("007", "Café", None, None)]


def test_vertically_merged_cell_is_repeated_in_each_row():
    workbook_file = openpyxl.load_workbook(write_workbook(Tests=[["id", "title"], ["R-1", "a"], [None, "b"]]))
    workbook_file["Tests"].merge_cells("A2:A3")
    workbook_file.save("t.xlsx")
    assert [row[:2] for row in read_rows("t.xlsx")] == [("R-1", "a"), ("R-1", "b")]


def test_vertically_merged_ods_cell_is_repeated_in_each_row():
    cell = '<table:table-cell office:value-type="string"{1}><text:p>{0}</text:p></table:table-cell>'
    rows = [
        cell.format("id", "") + cell.format("title", ""),
        cell.format("R-1", ' table:number-rows-spanned="2"') + cell.format("a", ""),
        "<table:covered-table-cell/>" + cell.format("b", ""),
    ]
    table = '<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>'
    table += "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile("t.ods", "w") as workbook_file:
        workbook_file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        workbook_file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        workbook_file.writestr(
            "content.xml", f'<table:table {namespaces} table:name="Tests">{table}</table:table>'
        )
    assert [row[:2] for row in read_rows("t.ods")] == [("R-1", "a"), ("R-1", "b")]


def test_missing_values_and_lists_in_a_frame_are_converted():
    frame = pd.DataFrame(
        {"id": [1, None], "title": [["a", "b"], None], "days": [pd.NA, 1.234], "due": pd.NaT}
    )
    assert read_rows(frame) == [("1", "a, b", None, None), ("", "", 1.234, None)]


def test_repeated_columns_are_all_read():
    [row] = read_sheet(
        write_input_file("t.csv", "id,Labels,Labels,Labels\n1,a,,b;c\n"), {"id": [], "labels": []}
    )
    assert row.get_list("labels") == ["a", "b", "c"]


def test_column_mapping_overrides_the_default_header():
    assert read_rows(write_input_file("t.csv", "id,Nr,title\n1,T-1,a\n"), id="nr")[0][0] == "T-1"


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        ("", {}, "holds no table"),
        ("key,title\n1,a\n", {}, r"no column holds id.*Rename it\."),
        (VALID_CSV, {"title": "Titel"}, "no column 'Titel'. Did you mean 'title'"),
        (VALID_CSV, {"titel": "title"}, "no field 'titel'"),
        ("id,title\n1,a, b\n", {}, "line 2: it has 3 cells"),
        ('id,title\n1,a\n2,"b\n3,c\n', {}, "line 3: a quoted cell"),
        ("id;days\n1;1.234\n", {}, "line 2: days: '1.234' may be 1.234 or 1234"),
        ('id,days\n1,"1,234"\n', {}, "may be 1234 or 1.234"),
        ("id,days\n1,about 3\n", {}, "'about 3' is not a number"),
        ("id,due\n1,01/02/2026\n", {}, "may be 2026-02-01 or 2026-01-02"),
    ],
)
def test_invalid_table_error_names_the_cause(text, columns, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(write_input_file("t.csv", text), **columns)


def test_ambiguous_number_follows_the_column_format():
    assert [row[2] for row in read_rows(write_input_file("t.csv", "id;days\n1;1.234\n2;0,5\n"))] == [
        1234,
        0.5,
    ]


def test_invalid_workbooks_are_rejected():
    with pytest.raises(InputError, match="same columns"):
        read_rows(write_workbook(May=[["id"], [1]], June=[["id"], [2]]))
    workbook_file = openpyxl.Workbook()
    workbook_file.active["A1"] = workbook_file.active["XFD1048576"] = "id"
    workbook_file.save("wide.xlsx")
    with pytest.raises(InputError, match="limit"):
        read_rows("wide.xlsx")
    with pytest.raises(InputError, match="not a readable workbook"):
        read_rows(write_input_file("t.xlsx", VALID_CSV))


@given(st.lists(st.text(st.sampled_from("'=+-@ \t\r\n\",;.e1aé")), min_size=1, max_size=4))
@example(["'=1", "007", "TRUE", "mar-1", "a\r\nb", " x "])
def test_written_text_round_trips(texts):
    write_csv("out.csv", ["n", "text"], enumerate(texts))
    assert [row.get_text("text") for row in read_sheet("out.csv", {"n": [], "text": []})] == texts


def test_formula_like_and_numeric_text_is_escaped():
    convertible_texts = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "007", "123456789e12", "1-2", "true"]
    write_csv("out.csv", ["=head"], [[value] for value in [*convertible_texts, "plain", -1.5]])
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        cells = [cell for [cell] in csv.reader(file)]
    assert cells == ["'=head", *(f"'{text}" for text in convertible_texts), "plain", "-1.5"]
