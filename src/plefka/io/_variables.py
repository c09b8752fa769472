"""Columns with value labels and missing codes, as stored in SPSS, Stata, R and Parquet files."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .._data.cells import NO_ANSWER, affirmative, is_filled, meaning, spelled
from .._data.grid import Grid, Order, distinguishable, has_long_integers, intern, ranked
from .._data.table import listed, table_option
from .._data.variants import named_by


class Variable(NamedTuple):
    """A column as its file stores it. The readers of the formats do not interpret its values."""

    name: str
    values: Any  # an array or a pandas Series, with NaN or None for an empty cell
    labels: Mapping[Any, str] = {}  # the label of each code
    missing: Sequence[tuple[Any, Any]] = ()  # closed ranges of the codes that mean a missing value
    order: Sequence[Any] = ()  # the levels of an ordered factor, lowest first


def labelled_grid(
    variables: Sequence[Variable], missing: Sequence[str], codes: bool, categorical: bool
) -> tuple[Grid, list[str]]:
    """Return the grid that a text file of the same table would give, and notes.

    Codes are replaced by their labels, unless `codes` is true. `missing` may name codes or labels.
    The codes determine the order of the labels only if `categorical` is true. They never decide
    which label is +1, so that a text file of the same labels gives the same spins.
    """
    import pandas

    names = [variable.name for variable in variables]
    header = names if any(names) else None
    if not variables:
        return Grid(np.empty((0, 0))), []
    if all(map(_is_plain, variables)):
        return Grid(np.column_stack([x.values for x in variables]), names=header), []
    cells = np.empty((len(variables[0].values), len(names)), np.int32, order="F")
    # Add every label to the vocabulary, even an unused one, so that `missing` matches the same
    # cells here and when the grid is coded.
    words = [label for x in variables for label in (*x.labels.values(), *x.order)]
    absent = named_by(missing, words)
    orders, unused = [], []
    for j, variable in enumerate(variables):
        which, distinct = pandas.factorize(variable.values)  # An empty cell gets the index -1.
        column_words, order, ignored = _labelled(variable, distinct.tolist(), absent, codes)
        cells[:, j] = which + len(words) + 1
        words += [None, *column_words]
        orders.append(order if categorical or variable.order else {})
        unused += [
            f"{spelled(x)} means {variable.labels[x]!r} in {names[j]!r}" for x in ignored[-1:]
        ]
    places, vocabulary = intern(map(distinguishable, words))
    note = (
        f"Some columns were read as codes instead of their value labels: {listed(unused)}. If a "
        f"value means a missing answer, name its code or its label with {table_option('missing')}."
    )
    return Grid(places[cells], vocabulary, header, orders=orders), [note] * bool(unused)


def _is_plain(variable: Variable) -> bool:
    """Return whether a column holds only numbers, with no labels, order or missing values."""
    dtype = variable.values.dtype
    numeric = isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    numeric = numeric and not has_long_integers(variable.values)
    stated = variable.labels or variable.missing or variable.order
    return numeric and not stated and not np.isnan(variable.values).any()


def _labelled(
    variable: Variable, values: list[Any], absent: Callable[[Any], bool], codes: bool
) -> tuple[list[Any], Order, list[Any]]:
    """Return the cell for each distinct value, the cells' order, and codes with ignored labels."""
    labels = {code: text for code, text in variable.labels.items() if is_filled(text)}
    if not (labels or variable.missing or variable.order):
        return values, {}, []

    def is_answer(code: Any) -> bool:
        kind = str if isinstance(code, str) else Real if isinstance(code, Real) else type(code)
        ranges = (x for x in variable.missing if all(isinstance(end, kind) for end in x))
        text = labels.get(code, code)
        named = absent(code) or absent(text) or (code in labels and meaning(text) is None)
        return not named and not any(low <= code <= high for low, high in ranges)

    answers = sorted(filter(is_answer, labels))
    used = {*filter(is_answer, values)}
    said = {labels[code].strip() for code in used if code in labels}
    texts = {*map(meaning, said)}
    pair = texts if len(texts) == 2 else {meaning(labels[code]) for code in answers}
    is_yes_or_no = len(pair) == 2 and affirmative(*pair) is not None
    # Use the labels only if every value has a different one. Otherwise two values would be merged.
    if not labels or len(said) < len(used) or (codes and not is_yes_or_no):
        cells = [value if value in used else NO_ANSWER for value in values]
        order = ranked([x for x in variable.order if x is not None and is_answer(x)])
        return cells, order, [code for code in answers if code in used]
    cells = [labels[value] if value in used else NO_ANSWER for value in values]
    if any(isinstance(code, str) for code in answers):
        return cells, ranked([labels[code] for code in answers]), []
    # An unused code may have the same label as a used one. The used codes come last, and so win.
    return cells, {labels[x]: float(x) for x in sorted(answers, key=used.__contains__)}, []
