"""Reads a field inventory, exported from a spreadsheet as CSV, that gives the species of each tree id or code."""

import csv
import io
import re
from pathlib import Path

from crowncount.errors import BadInput
from crowncount.names import get_name_key, normalize_name
from crowncount.training.dataset.formats.annotations import read_text

_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}


def normalize_cell(value: object) -> str | None:
    """Return a cell or attribute as text, or None if it is blank. An id saved as 12.0 becomes 12."""
    text = re.sub(r"^(\d+)\.0$", r"\1", normalize_name(str(value)))
    return None if get_name_key(text) in _NO_VALUE else text


def read_species_table(path: Path, key_column: str, species_column: str) -> dict[str, str]:
    """Return the species, keyed by normalised id. The header is the first row that names both columns."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise BadInput(f"{path} is a workbook: save the sheet as CSV UTF-8.")
    text = read_text(path)
    columns = [get_name_key(key_column), get_name_key(species_column)]
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            headers = ([get_name_key(cell) for cell in row] for row in rows)
            header = next((row for row in headers if set(columns) <= set(row)), None)
            if header:
                return _parse_rows(path, header, columns, [(rows.line_num, row) for row in rows])
        except csv.Error as error:
            raise BadInput(f"{path}, line {rows.line_num}: {error}.") from None
    first_line = next((line for line in text.splitlines() if line.strip()), "")
    raise BadInput(
        f"{path} has no header row with both {key_column!r} and {species_column!r}; it starts with "
        f"{first_line[:300]!r}. Name the columns with `key_column` and `species_column`."
    )


def _parse_rows(path: Path, header: list[str], columns: list[str], rows: list[tuple[int, list[str]]]) -> dict[str, str]:
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise BadInput(f"{path} has more than one column named {repeated[0]!r}.")
    table: dict[str, str] = {}
    for line, row in rows:
        location = f"{path}, line {line}"
        if any(map(str.strip, row[len(header) :])):
            raise BadInput(
                f"{location}: more cells than the header has. Put quotes around a value that holds a separator."
            )
        cells = dict(zip(header, row, strict=False))
        key, species = (normalize_cell(cells.get(name, "")) for name in columns)
        if any("\n" in cells.get(name, "").strip() for name in columns):
            raise BadInput(f"{location}: a value runs over several lines. Is a closing quote missing above?")
        if key and species and get_name_key(table.setdefault(get_name_key(key), species)) != get_name_key(species):
            raise BadInput(f"{location}: {key} is {species} here, but {table[get_name_key(key)]} in an earlier row.")
    if not table:
        raise BadInput(f"{path} has no row with both an id and a species.")
    return table
