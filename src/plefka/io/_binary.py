"""Workbooks, and what all binary formats share: parsers' errors, and the choice of a part."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

from .._data.cells import UNCOMPUTED
from .._data.grid import distinguishable
from .._data.table import listed
from ._text import Row

# What each parser says when the file ends before its content does.
_ENDS_EARLY = re.compile(
    "not a zip file|EOF|truncated|could not read bytes|magic bytes not found in footer|"
    "Unable to read from file|expected number of rows|out of bounds for axis 0 with size 0|"
    "Failed to read all data|must be a multiple of element size|to float: ''|base 10: ''"
)


def sheet_rows(content: bytes, variable: str | None) -> tuple[str, list[Row]]:
    """The name and rows of an xlsx workbook's chosen sheet, or of its only one with a table."""
    import openpyxl

    def load(values: bool) -> Any:
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)

    sheets = {
        sheet.title: _stored_values(sheet)
        for sheet in load(values=True).worksheets
        if variable == sheet.title or sheet.sheet_state == "visible"
    }
    widths = {name: max(map(len, rows), default=0) for name, (rows, _) in sheets.items()}
    tables = [name for name, (rows, _) in sheets.items() if len(rows) > 1 and widths[name] > 1]
    name = choose(list(sheets), tables or list(sheets)[:1], variable, "sheet")
    rows, blanks = sheets[name]
    if blanks:  # openpyxl gives a cell's value or its formula, but never both
        formulas = _stored_values(load(values=False)[name])[0]
        for i, j in blanks:
            rows[i][j] = None if formulas[i][j] is None else UNCOMPUTED
    return name, [*enumerate((cells + [None] * (widths[name] - len(cells)) for cells in rows), 1)]


def _stored_values(sheet: Any) -> tuple[list[list], list[tuple[int, int]]]:
    """A sheet's rows, and the places of the cells that are stored with no value."""
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some writers record a wrong size
    rows, blanks = [], []
    for i, row in enumerate(sheet.rows):
        rows.append([distinguishable(cell.value) for cell in row])
        # A formula whose result is the empty text has the type "str".
        stored = ((j, cell) for j, cell in enumerate(row) if cell is not EMPTY_CELL)
        blanks += [(i, j) for j, cell in stored if cell.value is None and cell.data_type != "str"]
    return rows, blanks


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Run another library's parser, and turn its errors into one that names the cause."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles, classes and objects that are not read
            yield
    except (ChoiceError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, EOFError) or _ENDS_EARLY.search(str(error)):
            remedy = "It may be cut off: copy it again."
        elif "allow_pickle" in str(error):
            remedy = "It holds Python objects, which are never unpickled. Save an array of numbers."
        elif "RObjectType" in str(error):
            remedy = (
                "It holds a raw vector or another object that the library rdata cannot pass over. "
                'In R, save the table alone and without such columns: saveRDS(x, "x.rds").'
            )
        else:
            remedy = "Save the table again, in a file of its own or as CSV."
        raise ValueError(f"It cannot be read as {kind} ({error}). {remedy}") from error


class ChoiceError(ValueError):
    """The file is sound, but which part of it to read is unclear."""


def choose(names: list[str], likely: list[str], variable: str | None, kind: str) -> str:
    """The part that `variable` names, or else the only likely one."""
    if variable in names:
        return variable
    if variable is None and len(likely) == 1:
        return likely[0]
    if not names:
        raise ChoiceError(f"It holds no {kind}. Save the table in it.")
    problem = (
        f"It has no {kind} {variable!r}" if variable else f"It has several {kind}s with tables"
    )
    raise ChoiceError(f"{problem}. Choose one with --variable: {listed(names, 12)}.")
