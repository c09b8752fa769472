"""The reader of Excel workbooks, and helpers that all readers of binary formats share.

The helpers explain a parser's errors, and choose which sheet or variable of a file to read.
"""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

from .._data.cells import UNCOMPUTED
from .._data.grid import distinguishable
from .._data.table import listed
from .._support.options import option
from ._text import Row

# The messages with which the various parsers report a truncated file.
_ENDS_EARLY = re.compile(
    "not a zip file|EOF|truncated|could not read bytes|magic bytes not found in footer|"
    "Unable to read from file|expected number of rows|out of bounds for axis 0 with size 0|"
    "Failed to read all data|must be a multiple of element size|to float: ''|base 10: ''"
)


def sheet_rows(content: bytes, variable: str | None) -> tuple[str, list[Row]]:
    """Return the name and rows of one sheet of an xlsx workbook.

    This is the sheet named `variable`, or else the only visible sheet that holds a table.
    """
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
    if blanks:  # openpyxl loads either values or formulas, so finding formulas takes a second pass.
        formulas = _stored_values(load(values=False)[name])[0]
        for i, j in blanks:
            rows[i][j] = None if formulas[i][j] is None else UNCOMPUTED
    return name, [*enumerate((cells + [None] * (widths[name] - len(cells)) for cells in rows), 1)]


def _stored_values(sheet: Any) -> tuple[list[list], list[tuple[int, int]]]:
    """Return a sheet's rows, and the positions of the cells that are stored without a value."""
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # Some programs record the wrong size.
    rows, blanks = [], []
    for i, row in enumerate(sheet.rows):
        rows.append([distinguishable(cell.value) for cell in row])
        # A formula whose result is the empty string has the type "str", and does have a value.
        stored = ((j, cell) for j, cell in enumerate(row) if cell is not EMPTY_CELL)
        blanks += [(i, j) for j, cell in stored if cell.value is None and cell.data_type != "str"]
    return rows, blanks


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Turn any error from another library's parser into a `ValueError` that names the cause."""
    try:
        with warnings.catch_warnings():
            # The warnings concern styles, classes and objects that plefka does not read.
            warnings.simplefilter("ignore")
            yield
    except (ChoiceError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, EOFError) or _ENDS_EARLY.search(str(error)):
            remedy = "It may have been cut off. Copy it again."
        elif "allow_pickle" in str(error):
            remedy = (
                "It holds Python objects, which plefka never unpickles. Save an array of numbers "
                "instead."
            )
        elif "RObjectType" in str(error):
            remedy = (
                "It holds a raw vector or another object that the rdata library cannot parse. In "
                'R, remove any such columns and save the table by itself: saveRDS(x, "x.rds").'
            )
        else:
            remedy = "Save the table again, in a separate file or as CSV."
        raise ValueError(f"The file cannot be read as {kind} ({error}). {remedy}") from error


class ChoiceError(ValueError):
    """An error for a valid file in which it is unclear which sheet or variable to read."""


def choose(names: list[str], likely: list[str], variable: str | None, kind: str) -> str:
    """Return `variable` if it is among `names`, or the only `likely` name if `variable` is None."""
    if variable in names:
        return variable
    if variable is None and len(likely) == 1:
        return likely[0]
    if not names:
        raise ChoiceError(f"The file holds no {kind}. Save the data again, as a table.")
    problem = (
        f"no {kind} named {variable!r}" if variable else f"several {kind}s that could be the data"
    )
    raise ChoiceError(
        f"The file has {problem}. Choose one of these with the {option('variable')} option: "
        f"{listed(names, 12)}."
    )
