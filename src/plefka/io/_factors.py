"""From factor graphs, in the UAI and libDAI formats, to models."""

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

_MAX_POTTS = 1000  # states
_ROUNDING = 0.0101  # of a sum of probabilities, such as 0.33 + 0.33 + 0.33
_LINE_COST, _CHARACTER_COST = 400, 15  # bytes, up to the finished model
COMMENT = re.compile(r"#.*|^\s*c(\s.*)?$")  # within one line
Variables = dict[int, int]  # each one's number of states


class Factor(NamedTuple):
    """A table with an axis for each of its variables."""

    name: str  # for messages
    scope: tuple[int, ...]
    table: np.ndarray


class _Words:
    """The words of a file, taken one at a time, with errors that name their line."""

    def __init__(self, text: str) -> None:
        count = text.count("\n") + 1
        job = f"A factor graph of {count:,} lines"
        check_memory(_LINE_COST * count + _CHARACTER_COST * len(text), job, "Use a smaller one.")
        lines = enumerate(text.split("\n"), 1)
        self.words = ((n, word) for n, line in lines for word in COMMENT.sub("", line).split())
        self.line = 1

    def take(self, what: str, kind: Any = int, below: float = math.inf) -> Any:
        self.line, word = next(self.words, (self.line, ""))
        if not word:
            raise ValueError(f"It ends at line {self.line}, before {what}. Copy the file again.")
        try:
            if 0 <= (value := kind(word)) < below:
                return value
        except ValueError:
            pass
        rule = "a whole number" if kind is int else "a finite number"
        limit = "or more" if below == math.inf else f"to {below - 1}"
        raise ValueError(
            f"Line {self.line} has {word[:20]!r} for {what}. Make it {rule}, 0 {limit}."
        )

    def finish(self) -> None:
        for line, word in self.words:
            raise ValueError(
                f"Line {line} goes on with {word[:20]!r} after the end. Correct the counts above."
            )


def read_uai(text: str) -> tuple[Variables, list[Factor]]:
    """The variables and factors of a MARKOV or BAYES file, where the last variable runs fastest."""
    words = _Words(text)
    is_bayes = next(words.words)[1].upper() == "BAYES"
    n = words.take("the number of variables")
    variables = {i: _states(words, i) for i in range(n)}
    _check_size(variables)
    scopes = []
    for k in range(words.take("the number of factors")):
        size = words.take(f"the size of factor {k}")
        scope = tuple(words.take(f"a variable of factor {k}", int, n) for _ in range(size))
        scopes.append((_checked_name(k, scope, words.line), scope))
    factors = []
    for name, scope in scopes:
        shape = [variables[variable] for variable in scope]
        if (count := words.take(f"the length of {name}")) != math.prod(shape):
            raise ValueError(
                f"Line {words.line} gives {count} values for {name}. Give {math.prod(shape)}."
            )
        table = np.array([words.take(f"a value of {name}", float) for _ in range(count)])
        factors.append(Factor(name, scope, table.reshape(shape)))
        if is_bayes and scope:
            _check_conditional(factors[-1], words.line)
    words.finish()
    return variables, factors


def _check_conditional(factor: Factor, line: int) -> None:
    """Refuse a table that is no distribution of its last variable, the child, given the others."""
    sums = factor.table.sum(axis=-1).ravel()
    # Some writers leave zeros under a combination of parents that cannot occur.
    wrong = sums[(np.abs(sums - 1) > _ROUNDING) & (sums > 0)]
    if wrong.size:
        raise ValueError(
            f"It is a BAYES file, but the values of {factor.name}, up to line {line}, sum to "
            f"{wrong[0]:.4g} over the child, and not to 1. The child must be the last variable, "
            "and vary fastest; some programs write it slowest. Reorder the tables, or change "
            "BAYES to MARKOV to use them as they stand."
        )


def read_libdai(text: str) -> tuple[Variables, list[Factor]]:
    """The same for a .fg file, where the first variable runs fastest and zeros are left out."""
    words, factors = _Words(text), []
    variables: Variables = {}
    for k in range(words.take("the number of factors")):
        size = words.take(f"the size of factor {k}")
        scope = tuple(words.take(f"a variable of factor {k}") for _ in range(size))
        name = _checked_name(k, scope, words.line)
        for variable in scope:
            states = _states(words, variable)
            if variables.setdefault(variable, states) != states:
                raise ValueError(
                    f"Line {words.line} gives variable {variable} {states} states, and an earlier "
                    f"factor {variables[variable]}. Make them agree."
                )
        shape = [variables[variable] for variable in scope]
        _check_size(dict(zip(scope, shape, strict=True)), math.prod(shape))
        table = np.zeros(math.prod(shape))
        for _ in range(words.take(f"the length of {name}", int, len(table) + 1)):
            index = words.take(f"an index of {name}", int, len(table))
            table[index] = words.take(f"a value of {name}", float)
        factors.append(Factor(name, scope, table.reshape(shape, order="F")))
    words.finish()
    _check_size(variables)
    return dict(sorted(variables.items())), factors


def read_evidence(text: str, variables: Variables, case: int | None) -> list[Factor]:
    """A case is a count, then each variable and its state. Their number may come first."""
    lines = [cells for line in text.split("\n") if (cells := COMMENT.sub("", line).split())]
    total, words = sum(map(len, lines)), _Words(text)
    is_one = not lines or lines[0][0] == str(total // 2) * (total % 2)
    # Where the numbers fit either form, a case on each line tells.
    by_line = len(lines) > 1 and len(lines[0]) == 1 and all(len(line) % 2 for line in lines)
    by_line = by_line and lines[0][0] == str(len(lines) - 1)
    count = min(total, 1) if is_one and not by_line else words.take("the number of cases")
    cases = [[*_observations(words, variables)] for _ in range(count)] or [[]]
    words.finish()
    if not 1 <= (case if case is not None else len(cases) == 1) <= len(cases):
        raise ValueError(
            f"It holds {len(cases)} case{'s' * (len(cases) > 1)} of evidence. Choose one with "
            f"--case, from 1 to {len(cases)}."
        )
    return cases[(case or 1) - 1]


def _observations(words: _Words, variables: Variables) -> Iterator[Factor]:
    for _ in range(words.take("the number of observed variables")):
        if (variable := words.take("an observed variable")) not in variables:
            raise ValueError(
                f"Line {words.line} has variable {variable}, which the model lacks. Correct it."
            )
        state = words.take(f"the state of variable {variable}", int, variables[variable])
        yield Factor("the evidence", (variable,), 1.0 * (np.arange(variables[variable]) == state))


def _states(words: _Words, variable: int) -> int:
    states = words.take(f"the states of variable {variable}")
    if not states:
        raise ValueError(f"Variable {variable} has 0 states. Give it at least one.")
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
        raise ValueError(f"Line {line} has {name}, with a variable twice. List each once.")
    return name


def as_model(variables: Variables, factors: list[Factor]) -> SparseIsing | Potts | FactorGraph:
    """The model with the same Z, of couplings if it can be. Infinite fields forbid states."""
    if not variables:
        raise ValueError("It has no variables. Give it at least one.")
    possible = _possible_states(variables, factors)
    number = {variable: i for i, variable in enumerate(variables)}
    terms = []
    for _, scope, table in factors:
        # A forbidden state takes the entries of one that is possible, to keep them finite.
        stand_ins = (
            [k if k in possible[x] else possible[x][0] for k in range(variables[x])] for x in scope
        )
        with np.errstate(divide="ignore"):
            terms.append(([number[x] for x in scope], np.log(table[np.ix_(*stand_ins)])))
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
    """State 1 is +1."""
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
    """What the zeros leave of each variable, where one clamp can force the next."""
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
                f"No state is possible: {name} is zero wherever the rest allows. Check the zeros "
                "and the evidence."
            )
        for variable, used in zip(scope, np.argwhere(allowed).T, strict=True):
            if len(left := sorted({possible[variable][k] for k in used})) < len(possible[variable]):
                possible[variable] = left
                pending += touching[variable]
    return possible
