"""The readers of factor graphs in the UAI and libDAI formats, and their conversion to models."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._data.table import listed
from .._models.factor_graph import FactorGraph
from .._models.potts import Potts
from .._models.sparse import SparseIsing
from .._support.memory import check_memory, memory_limit
from .._support.options import option

_MAX_POTTS = 1000  # the most states per variable for which a Potts model is built
_ROUNDING = 0.0101  # how far a sum of probabilities may be from 1, as in 0.33 + 0.33 + 0.33
_LINE_COST, _CHARACTER_COST = 400, 15  # peak bytes of memory, including building the model
COMMENT = re.compile(r"#.*|^\s*c(\s.*)?$")  # applied to one line at a time
Variables = dict[int, int]  # the number of states of each variable


class Factor(NamedTuple):
    """A factor, whose table has one axis for each variable in its scope."""

    name: str  # for messages
    scope: tuple[int, ...]
    table: np.ndarray


class _Words:
    """A stream of the words in a file, whose errors name the line that was being read."""

    def __init__(self, text: str) -> None:
        count = text.count("\n") + 1
        job = f"Reading a factor graph of {count:,} lines"
        check_memory(_LINE_COST * count + _CHARACTER_COST * len(text), job, "Use a smaller model.")
        lines = enumerate(text.split("\n"), 1)
        self.words = ((n, word) for n, line in lines for word in COMMENT.sub("", line).split())
        self.line = 1

    def take(self, what: str, kind: Any = int, below: float = math.inf) -> Any:
        self.line, word = next(self.words, (self.line, ""))
        if not word:
            raise ValueError(
                f"The file ends at line {self.line}, before {what}. It may have been cut off, so "
                "get a new copy of it."
            )
        try:
            if 0 <= (value := kind(word)) < below:
                return value
        except ValueError:
            pass
        rule = "a whole number" if kind is int else "a finite number"
        limit = "that is 0 or more" if below == math.inf else f"from 0 to {below - 1}"
        raise ValueError(
            f"Line {self.line} has {word[:20]!r} for {what}. It must be {rule} {limit}."
        )

    def finish(self) -> None:
        for line, word in self.words:
            raise ValueError(
                f"Line {line} continues with {word[:20]!r} where the file should end. Check the "
                "counts earlier in the file."
            )


def read_uai(text: str) -> tuple[Variables, list[Factor]]:
    """Parse a UAI file of type MARKOV or BAYES, and return its variables and factors.

    In this format, the last variable of a factor varies fastest in its table.
    """
    words = _Words(text)
    is_bayes = next(words.words)[1].upper() == "BAYES"
    n = words.take("the number of variables")
    variables = {i: _states(words, i) for i in range(n)}
    _check_size(variables)
    scopes = []
    for k in range(words.take("the number of factors")):
        size = words.take(f"the number of variables of factor {k}")
        scope = tuple(words.take(f"a variable of factor {k}", int, n) for _ in range(size))
        scopes.append((_checked_name(k, scope, words.line), scope))
    factors = []
    for name, scope in scopes:
        shape = [variables[variable] for variable in scope]
        if (count := words.take(f"the number of values of {name}")) != math.prod(shape):
            raise ValueError(
                f"Line {words.line} says that {name} has {count} values, but its variables need "
                f"{math.prod(shape)}. Correct the count or the table."
            )
        table = np.array([words.take(f"a value of {name}", float) for _ in range(count)])
        factors.append(Factor(name, scope, table.reshape(shape)))
        if is_bayes and scope:
            _check_conditional(factors[-1], words.line)
    words.finish()
    return variables, factors


def _check_conditional(factor: Factor, line: int) -> None:
    """Raise an error unless the table is a conditional distribution of its last variable."""
    sums = factor.table.sum(axis=-1).ravel()
    # Some programs write all zeros for a combination of parents that cannot occur.
    wrong = sums[(np.abs(sums - 1) > _ROUNDING) & (sums > 0)]
    if wrong.size:
        raise ValueError(
            f"This is a BAYES file, but the values of {factor.name}, which end on line {line}, sum "
            f"to {wrong[0]:.4g} over the child variable instead of 1. The child must be the last "
            "variable, whose state changes fastest along the table, but some programs make it "
            "change slowest. Reorder the tables, or change BAYES to MARKOV to use them as they are."
        )


def read_libdai(text: str) -> tuple[Variables, list[Factor]]:
    """Parse a libDAI .fg file, and return its variables and factors.

    In this format, the first variable of a factor varies fastest, and zero entries are left out.
    """
    words, factors = _Words(text), []
    variables: Variables = {}
    for k in range(words.take("the number of factors")):
        size = words.take(f"the number of variables of factor {k}")
        scope = tuple(words.take(f"a variable of factor {k}") for _ in range(size))
        name = _checked_name(k, scope, words.line)
        for variable in scope:
            states = _states(words, variable)
            if variables.setdefault(variable, states) != states:
                raise ValueError(
                    f"Line {words.line} says that variable {variable} has {states} states, but an "
                    f"earlier factor says {variables[variable]}. Make them agree."
                )
        shape = [variables[variable] for variable in scope]
        _check_size(dict(zip(scope, shape, strict=True)), math.prod(shape))
        table = np.zeros(math.prod(shape))
        for _ in range(words.take(f"the number of values of {name}", int, len(table) + 1)):
            index = words.take(f"an index of {name}", int, len(table))
            table[index] = words.take(f"a value of {name}", float)
        factors.append(Factor(name, scope, table.reshape(shape, order="F")))
    words.finish()
    _check_size(variables)
    return dict(sorted(variables.items())), factors


def read_evidence(text: str, variables: Variables, case: int | None) -> list[Factor]:
    """Parse a UAI evidence file, and return the chosen case as one factor per observed variable.

    A case is the number of observed variables, followed by each variable and its state. The file
    may start with the number of cases.
    """
    lines = [cells for line in text.split("\n") if (cells := COMMENT.sub("", line).split())]
    total, words = sum(map(len, lines)), _Words(text)
    is_one = not lines or lines[0][0] == str(total // 2) * (total % 2)
    # The numbers can sometimes be read either as one case or as several. They are then read as
    # several if a count is followed by that many lines, each with one case.
    by_line = len(lines) > 1 and len(lines[0]) == 1 and all(len(line) % 2 for line in lines)
    by_line = by_line and lines[0][0] == str(len(lines) - 1)
    count = min(total, 1) if is_one and not by_line else words.take("the number of cases")
    cases = [[*_observations(words, variables)] for _ in range(count)] or [[]]
    words.finish()
    if not 1 <= (case if case is not None else len(cases) == 1) <= len(cases):
        raise ValueError(
            f"The file holds {len(cases)} case{'s' * (len(cases) > 1)} of evidence. Set the "
            f"{option('case')} option to a number from 1 to {len(cases)}."
        )
    return cases[(case or 1) - 1]


def _observations(words: _Words, variables: Variables) -> Iterator[Factor]:
    for _ in range(words.take("the number of observed variables")):
        if (variable := words.take("an observed variable")) not in variables:
            raise ValueError(
                f"Line {words.line} refers to variable {variable}, which is not in the model. "
                "Correct that line."
            )
        state = words.take(f"the state of variable {variable}", int, variables[variable])
        yield Factor("the evidence", (variable,), 1.0 * (np.arange(variables[variable]) == state))


def _states(words: _Words, variable: int) -> int:
    states = words.take(f"the number of states of variable {variable}")
    if not states:
        raise ValueError(f"Variable {variable} has 0 states. Every variable needs at least one.")
    return states


def _is_binary(variables: Variables) -> bool:
    return all(states == 2 for states in variables.values())


def _check_size(variables: Variables, entries: int = 0) -> None:
    n, q = len(variables), max(variables.values(), default=0)
    job = f"A factor graph of {n:,} variables with up to {q:,} states"
    check_memory(50.0 * (n * q + entries), job, "Use a model with smaller tables.")


def _checked_name(index: int, scope: tuple[int, ...], line: int) -> str:
    name = f"factor {index} (variables {listed([*map(str, scope)])})"
    if len(set(scope)) < len(scope):
        raise ValueError(
            f"Line {line} defines {name}, which has the same variable twice. List each variable "
            "once."
        )
    return name


def as_model(variables: Variables, factors: list[Factor]) -> SparseIsing | Potts | FactorGraph:
    """Convert factors to a model with the same partition function.

    The result is a `SparseIsing` or a `Potts` where possible, and a `FactorGraph` otherwise. If the
    zeros of the factors rule out a state of a variable, an infinite field excludes that state.
    """
    if not variables:
        raise ValueError("The file defines no variables. A model needs at least one.")
    possible = _possible_states(variables, factors)
    number = {variable: i for i, variable in enumerate(variables)}
    terms = []
    for _, scope, table in factors:
        # Replace the table entries for each forbidden state by those for an allowed state, so that
        # the logarithms stay finite. The infinite field still rules the state out.
        substitutes = (
            [k if k in possible[x] else possible[x][0] for k in range(variables[x])] for x in scope
        )
        with np.errstate(divide="ignore"):
            terms.append(([number[x] for x in scope], np.log(table[np.ix_(*substitutes)])))
    n, q = len(variables), max(variables.values())
    if all(len(scope) <= 2 and np.isfinite(logs).all() for scope, logs in terms):
        if _is_binary(variables):
            return _as_spins([*possible.values()], terms)
        if q <= _MAX_POTTS and 3 * 8 * (n * q) ** 2 <= memory_limit():
            return _as_potts([*possible.values()], terms, q)
    for x, states in variables.items():
        terms.append(([number[x]], np.where(np.isin(range(states), possible[x]), 0, -np.inf)))
    return FactorGraph([*variables.values()], terms)


def _as_spins(possible: list[list[int]], terms: list[tuple[list[int], Any]]) -> SparseIsing:
    """Build a `SparseIsing` from log-factors of binary variables, with state 1 as +1."""
    fields, offset = np.zeros(len(possible)), 0.0
    couplings: dict[tuple[int, ...], float] = defaultdict(float)
    for spins, logs in terms:
        offset += logs.mean()
        for axis, spin in enumerate(spins):
            fields[spin] += np.diff(logs, axis=axis).mean() / 2
        if len(spins) == 2:
            couplings[tuple(sorted(spins))] += (logs.trace() - logs[::-1].trace()) / 4
    for spin, states in enumerate(possible):
        if len(states) == 1:
            fields[spin] = np.inf if states[0] else -np.inf
    return SparseIsing(np.array([*couplings]), np.array([*couplings.values()]), fields, offset)


def _as_potts(possible: list[list[int]], terms: list[tuple[list[int], Any]], q: int) -> Potts:
    n, offset = len(possible), 0.0
    couplings, fields = np.zeros((n, q, n, q)), np.full((n, q), -np.inf)
    for unit, states in enumerate(possible):
        fields[unit, states] = 0
    for units, logs in terms:
        if len(units) == 2:
            (i, j), (a, b) = units, logs.shape
            couplings[i, :a, j, :b] += logs
            couplings[j, :b, i, :a] += logs.T
        elif units:
            fields[units[0], : len(logs)] += logs
        else:
            offset += logs
    return Potts(couplings, fields, offset)


def _possible_states(variables: Variables, factors: list[Factor]) -> dict[int, list[int]]:
    """Return the states of each variable that the zeros in the factors do not rule out.

    Ruling out a state of one variable can rule out states of others, so this repeats until nothing
    changes.
    """
    possible = {variable: [*range(states)] for variable, states in variables.items()}
    pending = [factor for factor in factors if not factor.table.all()]
    touching = defaultdict(list)
    for factor in pending:
        for variable in factor.scope:
            touching[variable].append(factor)
    while pending:
        name, scope, table = pending.pop()
        allowed = table[np.ix_(*(possible[variable] for variable in scope))] > 0
        if not allowed.any():
            raise ValueError(
                f"No state is possible: {name} is zero in every state that the other factors "
                "allow. Check the zeros in the tables, and the evidence."
            )
        for variable, used in zip(scope, np.argwhere(allowed).T, strict=True):
            if len(left := sorted({possible[variable][k] for k in used})) < len(possible[variable]):
                possible[variable] = left
                pending += touching[variable]
    return possible
