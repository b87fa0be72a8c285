"""Reads the planting distances of a block from its plot's fields, or else from the options."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from crowncount.survey.options import MAX_SPACING_M, MIN_SPACING_M

# Case and punctuation are ignored. A Shapefile truncates `tree_spacing_m` to `tree_spaci`.
_FIELD_NAME = re.compile(r"(?P<kind>row|interrow|tree|plant|inrow|)(?:spac[ing]*|dist[ance]*)(?P<unit>m|ft|)")
_VALUE = re.compile(r"(\d+(?:[.,]\d+)?)(?: ?(?:m|ft)? ?[x\u00d7*] ?(\d+(?:[.,]\d+)?))? ?(m|ft|)")


class Spacing(NamedTuple):
    row_m: float | None
    tree_m: float | None
    problem: str | None = None  # why a field could not be used


def read_spacing(options: Mapping[str, Any], fields: Mapping[str, Any]) -> Spacing:
    """Read fields such as `row_spacing_m` = 6 and `tree_spacing` = "2,5 m", or `spacing` = "6 x 2.5"."""
    row_m, tree_m = options.get("row_spacing_m"), options.get("tree_spacing_m")
    for name, value in fields.items():
        field = _FIELD_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower()))
        if not field or not value:  # an empty field is often stored as 0
            continue
        match = _VALUE.fullmatch(str(value).strip().lower())
        factor = 0.3048 if match and (match[3] or field["unit"]) == "ft" else 1
        metres = [float(text.replace(",", ".")) * factor for text in match.group(1, 2) if text] if match else []
        if not metres or not MIN_SPACING_M <= min(metres) <= max(metres) <= MAX_SPACING_M:
            limits = f"from {MIN_SPACING_M} to {MAX_SPACING_M} m"
            return Spacing(None, None, f"The field '{name}' holds '{value}', which is not a spacing {limits}.")
        if len(metres) == 2 or not field["kind"]:
            row_m, tree_m = max(metres), min(metres)
        elif field["kind"] in ("row", "interrow"):
            row_m = metres[0]
        else:
            tree_m = metres[0]
    return Spacing(row_m, tree_m)
