"""Workbooks as people save them. XlsxWriter makes them, and our output is read as XML."""

import datetime
import zipfile
from xml.etree import ElementTree

import openpyxl
import pytest
import xlsxwriter

from llamaloom.errors import InputError
from tests.pipeline import KEEP, read_jsonl, run, write_jsonl, write_pipeline

ROWS = [["id", "text"], ["007", "a\nb"], [8, "=c"]]
RECORDS = [{"id": "007", "text": "a\nb"}, {"id": 8, "text": "=c"}]


@pytest.fixture
def book(tmp_path):
    return xlsxwriter.Workbook(tmp_path / "in.xlsx", {"strings_to_formulas": False})


@pytest.fixture
def read(book, tmp_path):
    def records(output="out.jsonl", **options):
        if not book.fileclosed:
            book.close()
        paths = tmp_path / "in.xlsx", tmp_path / output
        run(write_pipeline(tmp_path, KEEP), *paths, restart=True, **options)
        return read_jsonl(paths[1]) if output == "out.jsonl" else paths[1]

    return records


def filled(book, rows, name=None, top=0, left=0):
    sheet = book.add_worksheet(name)
    for number, row in enumerate(rows, top):
        sheet.write_row(number, left, row)
    return sheet


def test_a_title_margins_and_empty_rows_are_left_out(book, read):
    sheet = filled(book, [ROWS[0], [], ROWS[1], [" "], ROWS[0], ROWS[2]], top=3, left=2)
    sheet.merge_range("C1:D2", "Reviews of May")
    sheet.write_blank(5000, 30, None, book.add_format({"bold": True}))
    assert read(said=(said := [])) == RECORDS and "is row 4" in said[0]


def test_the_sheet_is_the_one_with_the_fields(book, read):
    filled(book, [["Read me"]], "Notes")
    filled(book, [["text"], ["old"]], "Hidden").hide()
    filled(book, ROWS, "May")
    assert read(said=(said := [])) == RECORDS and "only the sheet 'May'" in said[0]
    assert read(sheet="Hidden") == [{"text": "old"}]
    with pytest.raises(InputError, match="Did you mean 'May'"):
        read(sheet="may")
    with pytest.raises(InputError, match="delimiter has no effect"):
        read(delimiter=";")


def test_two_sheets_that_fit_need_a_choice(book, read):
    filled(book, ROWS, "May")
    filled(book, ROWS, "June")
    with pytest.raises(InputError, match=r"'May' or 'June'.*--sheet"):
        read()


def test_merged_cells_count_in_each_of_their_rows(book, read):
    sheet = filled(book, [[None, None, "Shop"], [None, None, "name"], [None, "a", 1], [None, "b"]])
    for cells, value in ("A1:A2", "id"), ("B1:B2", "text"), ("A3:A4", 7):
        sheet.merge_range(cells, value)
    assert read() == [{"id": 7, "text": "a", "name": 1}, {"id": 7, "text": "b", "name": ""}]


def test_cells_keep_their_kinds(book, read):
    day = datetime.datetime(2024, 2, 1)
    cells = {
        "day": (day, "dd/mm/yyyy", "2024-02-01"),
        "moment": (day, "m/d/yy h:mm", "2024-02-01T00:00:00"),
        "time": (datetime.time(9, 30), "h:mm", "09:30:00"),
        "span": (1.5, "[h]:mm", "36:00:00"),
        "zip": (123, "00000", "00123"),
        "share": (0.1500000000000001, "0%", 0.15),
        "paid": (True, "General", True),
        "text": ("a\r\nb\x07", "@", "a\nb\x07"),
    }
    sheet = filled(book, [list(cells)])
    for column, (value, form, _) in enumerate(cells.values()):
        sheet.write(1, column, value, book.add_format({"num_format": form}))
    assert read() == [{name: expected for name, (_, _, expected) in cells.items()}]
    again = openpyxl.load_workbook(read("out.xlsx")).active
    assert [again[place].value for place in ("A2", "E2", "F2", "G2")] == [day, "00123", 0.15, True]


def test_a_formula_gives_its_result_and_an_error_fails_its_record(book, read):
    sheet = filled(book, [["text", "n"]])
    for place, result in {"A2": "ab", "B2": 3, "A3": "#N/A", "A4": "c", "B4": "#REF!"}.items():
        sheet.write_formula(place, "=Z1", None, result)
    assert read(said=(said := [])) == [{"text": "ab", "n": 3}, {"text": "c", "n": "#REF!"}]
    assert "row 3: Its cell A3 shows the error #N/A" in said[0]


@pytest.mark.parametrize("result", [0, ""])
def test_a_formula_that_was_never_calculated_is_refused(book, read, result):
    filled(book, ROWS).write_formula("B3", "=A3", None, result)
    with pytest.raises(InputError, match="cell B3: its formula has no saved result"):
        read()


def test_every_text_is_written_as_a_text_cell(tmp_path):
    texts = ["=1+1", "+A1", "@SUM(1)", "#N/A", "007", "1e3", " é\x07", "_x0007_", "<r>a</r>"]
    records = [{"text": text, "=n": 1.5, "long": 10**16 + 1} for text in [*texts, "x" * 40000]]
    job = write_pipeline(tmp_path, KEEP), write_jsonl(tmp_path / "in.jsonl", records)
    output = tmp_path / "out.xlsx"
    assert run(*job, output, said=(said := [])).failed == 1
    assert "a cell holds 32,767" in said[0]
    with zipfile.ZipFile(output) as archive:
        sheet = ElementTree.fromstring(archive.read("xl/worksheets/sheet1.xml"))
    assert not sheet.findall(".//{*}f")
    assert {one.get("t") for one in sheet.findall(".//{*}c") if one.get("r")[0] == "A"} == {
        "inlineStr"
    }
    run(job[0], output, tmp_path / "back.jsonl")
    expected = [one | {"long": "10000000000000001"} for one in records[:-1]]
    assert read_jsonl(tmp_path / "back.jsonl") == expected
    run(*job, tmp_path / "again.xlsx")
    assert (tmp_path / "again.xlsx").read_bytes() == output.read_bytes()
