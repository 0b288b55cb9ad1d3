"""Detection of formulas whose result is not stored in an .xlsx workbook. Calamine reads those as empty cells."""

import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

UNCALCULATED = "#UNCALCULATED!"
"""The error value that replaces a formula without a stored result."""


def find_uncalculated_cells(path: Path, sheet: str) -> list[tuple[int, int]]:
    """Return the zero-based row and column indices of the formulas in `sheet` that have no stored result."""
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        attributes = next(item.attrib for item in workbook.iterfind(".//{*}sheet") if item.get("name") == sheet)
        relation_id = next(value for key, value in attributes.items() if key.endswith("}id"))
        target = next(item.attrib["Target"] for item in relations if item.get("Id") == relation_id)
        contents = archive.read("xl/" + target.removeprefix("/").removeprefix("xl/"))
    if not re.search(rb"[<:]f[ />]", contents):
        return []
    # XlsxWriter stores 0 for every formula, and requests a calculation when the workbook is opened.
    has_placeholders = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    cells = []
    for cell in ElementTree.fromstring(contents).iterfind(".//{*}c[{*}f]"):
        result = cell.findtext("{*}v")
        is_uncalculated = (has_placeholders and result == "0") if result else cell.get("t") != "str" or result is None
        if is_uncalculated and (reference := re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", ""))):
            column = sum((ord(letter) - 64) * 26**power for power, letter in enumerate(reversed(reference[1])))
            cells.append((int(reference[2]) - 1, column - 1))
    return cells
