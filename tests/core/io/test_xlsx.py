"""Excel workbooks, beyond what `test_every_command` saves."""

import gzip
import io
import zipfile

import openpyxl
import pytest

from seer.core.problem import Conv
from tests.core.io.awkward import workbook
from tests.core.io.test_problems import problems, read, refusal
from tests.core.test_problem import BASE

ROWS = [[*BASE, "name"], [*BASE.values(), 'the "first"\tone']]


def rewritten(data, change):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            content = change(old.read(name)) if "sheet1" in name else old.read(name)
            new.writestr(name, content, zipfile.ZIP_DEFLATED)
    return out.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_row_has_its_text_and_its_place(pack):
    [row] = read(pack(workbook([["Layers"], [], *ROWS])))[1]
    assert row == (Conv(**BASE), None, ('the "first"\tone',), "standard input, row 4")


def test_a_formula_gives_its_saved_value():
    data = workbook([[*BASE, "stride"], [*BASE.values(), "=1+1"]])
    calculated = rewritten(
        data, lambda xml: xml.replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>")
    )
    assert problems(calculated) == [Conv(**BASE, stride=2)]
    assert "row 2, column 'stride'" in refusal(data)


def test_a_merged_cell_counts_in_each_of_its_rows_and_columns():
    rows = [["Layers"], ["stride", *"nchwkrs"], [2, 32, 64, 56, None, 128, 3, 3]]
    book = openpyxl.load_workbook(io.BytesIO(workbook([*rows, [None, *BASE.values()]])))
    for cells in "A1:H1", "A3:A4", "D3:E3":
        book.active.merge_cells(cells)
    book.save(out := io.BytesIO())
    assert problems(out.getvalue()) == [Conv(**BASE, stride=2)] * 2


def test_a_hidden_sheet_does_not_count():
    book = openpyxl.load_workbook(io.BytesIO(workbook(ROWS, ROWS)))
    book.worksheets[1].sheet_state = "hidden"
    book.save(out := io.BytesIO())
    assert problems(out.getvalue()) == [Conv(**BASE)]


def test_a_zip_bomb_is_refused_before_it_is_unpacked():
    assert "unpacks to more than" in refusal(
        rewritten(workbook(ROWS), lambda xml: xml + b" " * 2**25)
    )


def test_a_row_far_past_the_last_that_excel_has_is_refused():
    far = rewritten(workbook(ROWS), lambda xml: xml.replace(b'<row r="2"', b'<row r="2000000000"'))
    assert "empty rows" in refusal(far)


@pytest.mark.parametrize(
    "data",
    [workbook(ROWS)[:-50], rewritten(workbook(ROWS), lambda xml: xml[:-200])],
    ids=["zip", "xml"],
)
def test_a_damaged_workbook_is_refused(data):
    assert "cut off or damaged" in refusal(data)


def test_another_zip_file_is_refused():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("layers.csv", "n,c")
    assert "unpack it" in refusal(out.getvalue())


PRODUCTS = [
    ["Products", "M", "N", "K", "A Transpose"],
    ["", 64, 16, 64, "N"],
    [],
    ["", 8, 8, 8, "T"],
]
CONVOLUTIONS = [["Convolution"], ["", *BASE], *[["", *BASE.values()], []] * 2, ["", "* a remark"]]
RECURRENT = [["LSTM", "Hidden units", "N", "Timesteps"], [], ["", 512, 16, 25]]


@pytest.mark.parametrize(
    "save", [workbook, lambda r: "".join(f"{','.join(map(str, x))}\n" for x in r)]
)
def test_tables_of_other_work_are_passed_over(save):
    rows = [*PRODUCTS, [], *CONVOLUTIONS, [], *RECURRENT, [], *CONVOLUTIONS]
    found = read(save(rows))[1]
    assert [row.conv for row in found] == [Conv(**BASE)] * 4
    assert [row.place.split()[-1] for row in found] == ["8", "10", "20", "22"]
    assert "A Transpose" in refusal(save(PRODUCTS))
    faulty = [["n", "c", "h", "w", "r", "s"], [1, 2, 3, 4, 1, 1], []]
    assert "no column for k" in refusal(save([*faulty, *CONVOLUTIONS]))
