"""The merged cells of an ods workbook, which calamine does not report."""

import re
import zipfile
from pathlib import Path

lazy from defusedxml.ElementTree import fromstring

type CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The row and column of a range's first cell and of its last, counted from 0."""

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_merged_ranges(path: Path) -> dict[str, list[CellRange]]:
    """Return the first column of each range that spans several rows, by sheet name."""
    ranges: dict[str, list[CellRange]] = {}
    with zipfile.ZipFile(path) as archive:
        content = archive.read("content.xml")
    if not re.search(rb"number-rows-spanned=[\"'](?!1[\"'])", content):
        return ranges
    for table in fromstring(content).iter(f"{_TABLE}table"):
        sheet_ranges = ranges.setdefault(table.get(f"{_TABLE}name", ""), [])
        row_index = 0
        for row in table.iter(f"{_TABLE}table-row"):
            column_index = 0
            for cell in row:
                if (row_span := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
                    sheet_ranges.append(((row_index, column_index), (row_index + row_span - 1, column_index)))
                column_index += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
            row_index += int(row.get(f"{_TABLE}number-rows-repeated", 1))
    return ranges
