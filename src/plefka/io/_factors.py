"""From factor graphs, in the UAI and libDAI formats, to Ising models."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._data.table import listed
from .._models.sparse import SparseIsing


class Factor(NamedTuple):
    """A table with an axis for each of its variables."""

    name: str  # for messages
    scope: tuple[int, ...]
    table: np.ndarray


class _Words:
    """The words of a file, taken one at a time, with errors that name their line."""

    def __init__(self, text: str) -> None:
        lines = enumerate(text.split("\n"), 1)
        self.words = ((n, word) for n, line in lines for word in line.split("#")[0].split())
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


def read_uai(text: str) -> tuple[list[int], list[Factor]]:
    """The variables and factors of a MARKOV or BAYES file, where the last variable runs fastest."""
    words = _Words(text)
    next(words.words)
    n = words.take("the number of variables")
    for i in range(n):
        _check_states(i, words.take(f"the states of variable {i}"))
    scopes = []
    for k in range(words.take("the number of factors")):
        size = words.take(f"the size of factor {k}")
        scope = tuple(words.take(f"a variable of factor {k}", int, n) for _ in range(size))
        scopes.append((_checked_name(k, scope, words.line), scope))
    factors = []
    for name, scope in scopes:
        if (count := words.take(f"the length of {name}")) != 2 ** len(scope):
            raise ValueError(
                f"Line {words.line} gives {count} values for {name}. Give {2 ** len(scope)}."
            )
        table = np.array([words.take(f"a value of {name}", float) for _ in range(count)])
        factors.append(Factor(name, scope, table.reshape([2] * len(scope))))
    words.finish()
    return list(range(n)), factors


def read_libdai(text: str) -> tuple[list[int], list[Factor]]:
    """The same for a .fg file, where the first variable runs fastest and zeros are left out."""
    words, factors = _Words(text), []
    for k in range(words.take("the number of factors")):
        size = words.take(f"the size of factor {k}")
        scope = tuple(words.take(f"a variable of factor {k}") for _ in range(size))
        name = _checked_name(k, scope, words.line)
        for variable in scope:
            _check_states(variable, words.take(f"the states of variable {variable}"))
        table = np.zeros(2**size)
        for _ in range(words.take(f"the length of {name}", int, len(table) + 1)):
            index = words.take(f"an index of {name}", int, len(table))
            table[index] = words.take(f"a value of {name}", float)
        factors.append(Factor(name, scope, table.reshape([2] * size, order="F")))
    words.finish()
    return sorted({variable for factor in factors for variable in factor.scope}), factors


def read_evidence(text: str, variables: list[int]) -> Iterator[Factor]:
    """A count, then a variable and its state for each. An older form starts with a 1."""
    words, known = _Words(text), set(variables)
    total = sum(1 for _ in _Words(text).words)
    if total % 2 == 0 and total and words.take("the number of cases") != 1:
        raise ValueError("It is not one case of evidence. Give a count, then variable and state.")
    for _ in range(words.take("the number of observed variables") if total else 0):
        if (variable := words.take("an observed variable")) not in known:
            raise ValueError(
                f"Line {words.line} has variable {variable}, which the model lacks. Correct it."
            )
        state = words.take(f"the state of variable {variable}", int, 2)
        yield Factor("the evidence", (variable,), np.eye(2)[state])
    words.finish()


def _check_states(variable: int, states: int) -> None:
    if states != 2:
        raise ValueError(f"Variable {variable} has {states} states. Use only binary variables.")


def _checked_name(index: int, scope: tuple[int, ...], line: int) -> str:
    name = f"factor {index} (variables {listed([*map(str, scope)])})"
    if len(scope) > 2 or len(set(scope)) < len(scope):
        raise ValueError(
            f"Line {line} has {name}, which is not supported. Use only factors of one variable, or "
            "of two different ones."
        )
    return name


def as_model(variables: list[int], factors: list[Factor]) -> SparseIsing:
    """The model with the same Z, in which state 1 is +1 and a forbidden state is a clamp."""
    if not variables:
        raise ValueError("It has no variables. Give it at least one.")
    possible = _possible_states(variables, factors)
    number = {variable: i for i, variable in enumerate(variables)}
    fields, offset = np.zeros(len(variables)), 0.0
    couplings: dict[tuple[int, ...], float] = defaultdict(float)
    for name, scope, table in factors:
        # A forbidden state takes the other's entries, so that the factor ignores that spin.
        table = table[np.ix_(*(np.resize(possible[variable], 2) for variable in scope))]
        if not table.all():
            raise ValueError(
                f"In {name}, a zero forbids a combination, which no finite coupling can. Replace "
                "it by a small positive number."
            )
        logs, spins = np.log(table), [number[variable] for variable in scope]
        offset += logs.mean()
        for axis, spin in enumerate(spins):
            fields[spin] += np.diff(logs, axis=axis).mean() / 2
        if len(spins) == 2:
            couplings[tuple(sorted(spins))] += (logs.trace() - logs[::-1].trace()) / 4
    for variable, states in possible.items():
        if len(states) == 1:
            fields[number[variable]] = np.inf if states[0] else -np.inf
    return SparseIsing(np.array([*couplings]), np.array([*couplings.values()]), fields, offset)


def _possible_states(variables: list[int], factors: list[Factor]) -> dict[int, list[int]]:
    """What the zeros leave of each variable, where one clamp can force the next."""
    possible = {variable: [0, 1] for variable in variables}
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
