"""Dialects of text files, and workbooks."""

import gzip
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fitlight import FitlightError
from fitlight.data import Table
from tests.support.tables import (
    REFERENCE_BODY,
    REFERENCE_CSV,
    REFERENCE_HEADER,
    REFERENCE_OPTIONS,
    assert_reference_cohort,
    make_reference_frame,
    make_table,
)

ROWS_WITH_NA = REFERENCE_BODY.replace(",,", ",NA,").splitlines()
QUOTED_HEADER = ",".join(f'"{name}"' for name in REFERENCE_HEADER.split(","))
NAMED_ROWS = [f'"{number}",{line}' for number, line in enumerate(ROWS_WITH_NA, 1)]
DIALECTS = {
    "semicolons and decimal commas": REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "semicolons and decimal points": REFERENCE_CSV.replace(",", ";"),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "tabs and decimal commas": REFERENCE_CSV.replace(",", "\t").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
    "title lines": 'ICU export, "final\nstay report,,\n\n' + REFERENCE_CSV,
    "empty rows": REFERENCE_CSV.replace("1\n", "1\n\n,,,,,,\n  \n"),
    "null strings": REFERENCE_CSV.replace("90,,", "90,NA,").replace("3.2,,", "3.2,null,").replace("60,,", "60,NaN,"),
    "upper-case header": REFERENCE_HEADER.upper() + "\n" + REFERENCE_BODY,
    "padded fields": REFERENCE_CSV.replace(",", " , "),
    "quoted fields": "\n".join('"' + line.replace(",", '","') + '"' for line in REFERENCE_CSV.splitlines()),
    "decomposed accents": REFERENCE_CSV.replace("é", "e\u0301"),
    "unsorted rows": "\n".join([REFERENCE_HEADER, *(REFERENCE_BODY.splitlines()[i] for i in (2, 4, 0, 3, 1))]),
    "pandas index": "\n".join(f"{i or ''},{line}" for i, line in enumerate(REFERENCE_CSV.splitlines())),
    "boolean strings": REFERENCE_CSV.replace(",1\n", ",TRUE\n").replace(",0\n", ",false\n"),
    "R write.csv": "\n".join([f'"",{QUOTED_HEADER}', *NAMED_ROWS]),
    "R row names": "\n".join([QUOTED_HEADER, *NAMED_ROWS]),
    "R write.table": "\n".join([QUOTED_HEADER, *NAMED_ROWS]).replace(",", " "),
    "R row names and tabs": "\n".join([QUOTED_HEADER, *NAMED_ROWS]).replace(",", "\t"),
    "fixed width": "\n".join(
        " ".join(f"{cell:>12}" for cell in line.split(",")) for line in ["Vitals", REFERENCE_HEADER, *ROWS_WITH_NA]
    ),
    "trailing commas": "\n".join([REFERENCE_HEADER, *(f"{line}," for line in ROWS_WITH_NA)]),
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_dialect_is_detected(text):
    assert_reference_cohort(make_table(text, label="died").cohort)


def test_gzip_file_with_special_characters_in_its_name_is_read():
    assert_reference_cohort(make_table(gzip.compress(REFERENCE_CSV.encode()), "it's [1]*.csv.gz", label="died").cohort)


def test_explicit_encoding_is_used():
    assert_reference_cohort(make_table(REFERENCE_CSV.encode("utf-16"), label="died", encoding="utf-16").cohort)


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (REFERENCE_CSV.replace("Ward,0\n", "Ward,0,5\n"), {}, "could not read"),
        (REFERENCE_CSV.encode("cp1252"), {}, "not utf-8 text.*`encoding`"),
        (REFERENCE_CSV, {"id": "patient"}, "no header with the columns 'patient' and 'hour'"),
        ("stay,hour,x,y\n1,0,80,120\n1,1,7", {}, "appears truncated: it ends in the incomplete row '1,1,7'"),
        ("stay,hour,temp\n1,0,36,5\n1,1,37,5\n", {}, "one more field than its header, .* not a unique row name"),
        ("stay hour hr sbp\n1 0 80 120\n1 1     120\n", {}, r"'1 1 +120' has 3 fields, expected 4"),
        (gzip.compress(REFERENCE_CSV.encode())[:-20], {"file_name": "truncated.csv.gz"}, "could not read"),
        (REFERENCE_CSV, {"file_name": "text.xlsx"}, "is damaged"),
        ("stay,hour,x\n,,\n", {"step": "1h"}, "has no rows, only a header"),
        ("stay,hour,ward\n1,0,ICU\n1,1,#NAME?\n", {}, "'ward' contains the spreadsheet error #NAME"),
    ],
    ids=[
        "long row",
        "encoding",
        "header",
        "truncated row",
        "extra field",
        "missing field",
        "truncated gzip",
        "workbook",
        "header alone",
        "error value",
    ],
)
def test_malformed_file_is_rejected(contents, options, message):
    with pytest.raises(FitlightError, match=message):
        make_table(contents, **options).read()


def test_only_sheet_with_a_header_is_selected():
    with pd.ExcelWriter("book.xlsx") as workbook:
        pd.DataFrame({"about": ["ICU export"]}).to_excel(workbook, sheet_name="Notes")
        make_reference_frame().to_excel(workbook, sheet_name="Vitals", startrow=3, startcol=1, index=False)
    assert_reference_cohort(Table("book.xlsx", **REFERENCE_OPTIONS).cohort)


@pytest.fixture(scope="module")
def two_sheet_workbook(tmp_path_factory):
    path = tmp_path_factory.mktemp("workbook") / "book.xlsx"
    times = [datetime(2024, 3, 5), datetime(2024, 3, 5, 2)]
    with pd.ExcelWriter(path) as workbook:
        for name in ("2023", "2024"):
            frame = pd.DataFrame({"stay": 1234567890123, "hour": times, "x": [1.5, int(name)]})
            frame.to_excel(workbook, sheet_name=name)
    return str(path)


def test_several_matching_sheets_are_rejected(two_sheet_workbook):
    with pytest.raises(FitlightError, match=r"2 sheets .* set `sheet` to one of 2023, 2024"):
        Table(two_sheet_workbook, "stay", "hour", "1h").read()


def test_sheet_option_selects_a_sheet(two_sheet_workbook):
    cohort = Table(two_sheet_workbook, "stay", "hour", "1h", sheet="2024").cohort
    assert cohort.ids.tolist() == ["1234567890123"]
    np.testing.assert_equal(cohort.values[:, 0], [1.5, np.nan, 2024])


def make_workbook_table(last_row, **options):
    workbook = openpyxl.Workbook()
    for row in ([], [None, "stay", "hour", "x"], [None, 1, 0, 5], [None, *last_row]):
        workbook.active.append(row)
    workbook.save("book.xlsx")
    return Table("book.xlsx", "stay", "hour", **options)


@pytest.mark.parametrize(
    ("last_row", "message"),
    [
        ([1, 1, "#REF!"], "'x' contains the spreadsheet error #REF!"),
        (["#REF!", 1, 6], "'stay' contains the spreadsheet error #REF!"),
        ([1, 1, "=D3+1"], "'x' contains a formula without a stored result"),
        (["=B3", "=C3+1", "=D3"], "'hour' contains a formula without a stored result"),
    ],
)
def test_cell_without_a_value_is_rejected(last_row, message):
    with pytest.raises(FitlightError, match=message):
        make_workbook_table(last_row).read()


def test_error_value_may_be_a_missing_code():
    cohort = make_workbook_table([1, 1, "#DIV/0!"], missing=["#DIV/0!"]).cohort
    np.testing.assert_equal(cohort.values[:, 0], [5, np.nan])
