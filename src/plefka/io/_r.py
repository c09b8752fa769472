"""The reader of data frames and matrices in R files.

The rdata library parses the file, but its converter is not used. That converter processes every
object in a workspace, merges columns that have the same name, and drops the attributes in which
haven stores labels and missing codes.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._data.cells import NESTED, spelled
from ._binary import choose, parsing
from ._variables import Variable

_KIND = "an R table"
_VECTORS = ("LGL", "INT", "REAL", "STR", "ALTREP")


def read_r(
    rdata: Any, content: bytes, variable: str | None, encoding: str | None
) -> tuple[list[Variable], list[str] | None]:
    """Return the columns of the chosen table (or the only one), and its row names if it has any."""
    workspace = content.startswith(b"RD")
    with parsing(_KIND):
        if content.startswith((b"A", b"RDA")) and not content.endswith(b"\n"):
            raise EOFError("its last line is incomplete")
        extension = ".rda" if workspace else ".rds"
        depth = sys.getrecursionlimit()
        try:  # rdata recurses once for each object in a workspace.
            sys.setrecursionlimit(depth + min(len(content) // 8, 10**9))
            parsed = rdata.parser.parse_data(content, expand_altrep=False, extension=extension)
        finally:
            sys.setrecursionlimit(depth)
        top = _Object(parsed.object, rdata.parser, encoding or parsed.extra.encoding or "utf-8")
        if workspace:
            objects = dict(top.pairs())
        elif top.kind == "VEC" and not top.is_table:
            items = top.items()
            names = top.get("names") or [""] * len(items)
            objects = {x or str(k + 1): items[k] for k, x in enumerate(names)}
        else:
            objects = {"": top}
        tables = [name for name, item in objects.items() if item.is_table]
        table = objects[choose(tables, tables, variable, "variable" if tables else "table")]
        return _of_frame(table) if table.kind == "VEC" else _of_matrix(table)


class _Object(NamedTuple):
    """A parsed R object, whose parts are converted only on request."""

    node: Any
    parser: Any  # the module rdata.parser
    encoding: str  # the default for strings that declare no encoding

    @property
    def kind(self) -> str:
        return self.node.info.type.name

    @property
    def is_table(self) -> bool:
        if self.kind == "VEC":
            return "data.frame" in self.get("class")
        return self.kind in _VECTORS and len(self.get("dim")) == 2

    def child(self, node: Any) -> "_Object":
        return self._replace(node=node.referenced_object or node)

    def items(self) -> list["_Object"]:
        """Return the elements of a list."""
        return [*map(self.child, self.node.value)]

    def pairs(self) -> Iterator[tuple[str, "_Object"]]:
        """Yield the named elements of a pairlist, in which R stores workspaces and attributes."""
        node = self.node
        while node is not None and node.info.type.name == "LIST":
            name = self.text(self.child(node.tag).node.value)
            yield name or "", self.child(node.value[0])
            node = node.value[1]

    def attribute(self, name: str) -> "_Object | None":
        node = self.node.value[2] if self.kind == "ALTREP" else self.node.attributes
        return next((x for key, x in self._replace(node=node).pairs() if key == name), None)

    def get(self, name: str) -> list[Any]:
        """Return the values of a vector attribute, or an empty list if there is no such vector."""
        found = self.attribute(name)
        return [] if found is None or found.kind not in _VECTORS else found.values().tolist()

    def text(self, node: Any) -> str | None:
        flags = self.parser.CharFlags
        stated = "utf-8" if node.info.gp & flags.UTF8 else self.encoding
        # R also reads Latin-1 as cp1252.
        stated = "cp1252" if node.info.gp & flags.LATIN1 else stated
        return None if node.value is None else node.value.decode(stated, "backslashreplace")

    def values(self) -> np.ndarray:
        """Return the elements of a vector, with NaN or None for NA."""
        values = self.node.value
        if self.kind == "ALTREP":  # a compact form: 1:n, or a wrapper around another vector
            form, state = self.child(values[0].value[0]).node.value.value, values[1]
            if form == b"deferred_string":
                numbers = self.child(state.value[0]).values().tolist()
                return np.array([spelled(x) if x == x else None for x in numbers], object)
            if form.startswith(b"wrap_"):
                return self.child(state.value[0]).values()
            return self.parser.DEFAULT_ALTREP_MAP[form](state)[1]
        if self.kind == "STR":
            return np.array([*map(self.text, values)], object)
        if self.kind == "LGL":
            return np.array(values.tolist(), object)  # A masked element becomes None.
        return (
            values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)
        )


def _of_frame(frame: _Object) -> tuple[list[Variable], list[str] | None]:
    rows, columns = frame.get("row.names"), frame.items()
    # If the rows have no names, R stores NA followed by the number of rows.
    counted = len(rows) == 2 and rows[0] != rows[0]
    count = int(abs(rows[1])) if counted else len(rows)
    variables = [
        _of_vector(name or "", column)
        if column.kind in _VECTORS and len(column.get("dim")) < 2
        else Variable(name or "", np.full(count, NESTED, object))
        for name, column in zip(frame.get("names") or [""] * len(columns), columns, strict=True)
    ]
    return variables, None if counted else [*map(spelled, rows)]


def _of_matrix(matrix: _Object) -> tuple[list[Variable], list[str] | None]:
    whole, (height, width) = _of_vector("", matrix), matrix.get("dim")
    margins = matrix.attribute("dimnames")
    rows, names = (
        [[y or "" for y in x.values()] if x.kind in _VECTORS else None for x in margins.items()]
        if margins is not None
        else (None, None)
    )
    columns = zip(names or [""] * width, whole.values.reshape(width, height), strict=True)
    return [whole._replace(name=name, values=values) for name, values in columns], rows


def _of_vector(name: str, vector: _Object) -> Variable:
    values, classes = vector.values(), vector.get("class")
    if "factor" in classes:
        levels = vector.get("levels")
        values = np.array([None, *levels], object)[np.nan_to_num(values).astype(int)]
        return Variable(name, values, order=levels if "ordered" in classes else ())
    if "integer64" in classes:  # The bit64 package stores integers in the bits of doubles.
        whole = np.ma.masked_equal(values.view(np.int64), np.iinfo(np.int64).min)
        values = np.array(whole.tolist(), object)
    elif "Date" in classes or "POSIXct" in classes:
        microseconds = values * (86_400e6 if "Date" in classes else 1e6)
        values = np.rint(microseconds).astype("datetime64[us]").astype(str)
    labels = {}
    if (stated := vector.attribute("labels")) is not None and stated.kind in _VECTORS:
        pairs = zip(vector.get("labels"), stated.get("names"), strict=False)
        labels = {code: text for code, text in pairs if code == code and code is not None}
    missing = [(code, code) for code in vector.get("na_values")]
    missing += [(span[0], span[1])] if (span := vector.get("na_range")) else []
    return Variable(name, values, labels, missing)
