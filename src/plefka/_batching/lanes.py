"""Running a jaxpr on a batch, with more care than `vmap` for its loops and branches.

`vmap` puts the batch first inside every loop. For a model of a dozen units, that leaves the
processor's vector lanes with rows too short to fill them. It also runs every branch for every
member, and lets a member that has left a loop prolong the loops within it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jaxtyping import Array, Bool

from .operations import apply, is_batched, widened

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


class Lanes(NamedTuple):
    """A batch being run."""

    width: int
    axis: int  # 0 or -1
    narrow: int  # a branch that holds a loop is run for this many of its members at a time
    active: Bool[Array, " width"] | None = None  # whose results will be read, if not everyone's

    def run(self, closed: Any, arguments: Sequence[Any], consts: Any = None) -> list[Any]:
        """The jaxpr's results. Each has lanes only if it depends on an argument that has."""
        jaxpr, consts = closed.jaxpr, closed.consts if consts is None else consts
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atoms: Any) -> list[Any]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            results = self._equation(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def run_wide(self, closed: Any, arguments: Sequence[Any], consts: Any = None) -> list[Array]:
        """The same, with lanes on every result."""
        return self._widened(self.run(closed, arguments, consts), closed.jaxpr.outvars)

    def _equation(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, options = equation.primitive.name, equation.params
        if any(map(is_batched, operands, equation.invars)):
            if name in _CALLS:
                return self.run(options[_CALLS[name]], operands)
            if name == "while" and not options["cond_jaxpr"].out_avals[0].ndim:  # else a vmap's
                return self._while(options, operands)
            if name == "cond" and not options.get("branches_platforms"):
                return self._cond(options["branches"], operands[0], operands[1:])
            if name == "scan" and (counts := _scan_counts(options)):
                return self._scan(options, operands, *counts)
        return apply(equation, operands, self.width, self.axis)

    def _while(self, options: Any, operands: list[Any]) -> list[Any]:
        test, body = options["cond_jaxpr"], options["body_jaxpr"]
        given, consts, carry = _split(operands, options["cond_nconsts"], options["body_nconsts"])
        flags = _carried(body, consts, carry, [])
        test_flags = [*map(is_batched, given, test.jaxpr.invars), *flags]
        if not reached(test, test_flags)[0]:
            return lax.while_loop(
                lambda carry: self.run(test, given + carry)[0],
                lambda carry: self._widened(
                    self.run(body, consts + carry), body.jaxpr.outvars, flags
                ),
                self._widened(carry, body.jaxpr.outvars, flags),
            )

        # Members that are still going agree on what depends on none of them, such as a counter.
        # That is carried twice: without lanes for the body, and with them for the result.
        def advance(
            state: tuple[Array, list[Any], list[Array]],
        ) -> tuple[Array, list[Any], list[Array]]:
            going, common, own = state
            carry = [a if b is None else b for a, b in zip(own, common, strict=True)]
            new = self._replace(active=going).run(body, consts + carry)
            own = self._chosen(going, self._widened(new, body.jaxpr.outvars), own)
            common = [None if flag else x for x, flag in zip(new, flags, strict=True)]
            carry = [a if b is None else b for a, b in zip(own, common, strict=True)]
            return going & self.run_wide(test, given + carry)[0], common, own

        going = self._among(self.run_wide(test, given + carry)[0])
        common = [None if flag else x for x, flag in zip(carry, flags, strict=True)]
        start = (going, common, self._widened(carry, body.jaxpr.outvars))
        return lax.while_loop(lambda state: state[0].any(), advance, start)[2]

    def _scan(self, options: Any, operands: list[Any], n_consts: int, n_carry: int) -> list[Any]:
        body, (consts, carry, items) = options["jaxpr"], _split(operands, n_consts, n_carry)
        items = self._swapped(items, body.jaxpr.invars[n_consts + n_carry :])
        rows: Any = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in items]
        flags, variables = _carried(body, consts, carry, rows), body.jaxpr.outvars[:n_carry]

        def advance(carry: list[Any], item: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(body, consts + carry + item)
            return self._widened(results[:n_carry], variables, flags), results[n_carry:]

        settings = {name: options[name] for name in ("length", "reverse", "unroll")}
        carry, rows = lax.scan(advance, self._widened(carry, variables, flags), items, **settings)
        return carry + self._swapped(rows, body.jaxpr.outvars[n_carry:])

    def _swapped(self, stacks: list[Array], rows: Any) -> list[Array]:
        """A scan's items with the batch behind their first axis, or its results with it before."""
        return [
            x.swapaxes(0, 1) if self.axis == 0 and x.ndim > row.aval.ndim + 1 else x
            for x, row in zip(stacks, rows, strict=True)
        ]

    def _cond(self, branches: Any, index: Array, operands: list[Any]) -> list[Array]:
        if not jnp.ndim(index):
            return lax.switch(index, [lambda x=x: self.run_wide(x, operands) for x in branches])
        results = self._replace(active=self._among(index == 0)).run_wide(branches[0], operands)
        for number, branch in enumerate(branches[1:], 1):
            results = self._branch(branch, operands, self._among(index == number), results)
        return results

    def _branch(self, branch: Any, operands: list[Any], taken: Array, results: Any) -> list[Array]:
        """The results, with the branch's own in the lanes where it is taken."""
        if self.narrow >= self.width or not any(_loops(branch.jaxpr)):
            lanes = self._replace(active=taken)
            return lax.cond(
                taken.any(),
                lambda: self._chosen(taken, lanes.run_wide(branch, operands), results),
                lambda: results,
            )

        def some(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            waiting, results = state
            marks, members = lax.top_k(waiting.astype(jnp.float32), self.narrow)
            gathered = [
                self._at(x, members).get(mode="clip", wrap_negative_indices=False)
                if is_batched(x, variable)
                else x
                for x, variable in zip(operands, branch.jaxpr.invars, strict=True)
            ]
            found = self._replace(width=self.narrow, active=marks > 0).run_wide(branch, gathered)
            places = jnp.where(marks > 0, members, self.width)
            waiting, *results = (
                self._at(old, places).set(new, mode="drop", wrap_negative_indices=False)
                for old, new in zip([waiting, *results], [False, *found], strict=True)
            )
            return waiting, results

        return lax.while_loop(lambda state: state[0].any(), some, (taken, results))[1]

    def _chosen(self, members: Array, new: list[Array], old: list[Array]) -> list[Array]:
        def choose(a: Array, b: Array) -> Array:
            mask = lax.broadcast_in_dim(members, a.shape, (self.axis % a.ndim,))
            if a.dtype not in (jnp.float32, jnp.float64):
                return lax.select(mask, a, b)
            # By bits, since a choice in place becomes a masked store, which can be far slower.
            bits, kind = lax.bitcast_convert_type, f"int{8 * a.dtype.itemsize}"
            mask = -mask.astype(kind)
            return bits(bits(a, kind) & mask | bits(b, kind) & ~mask, a.dtype)

        return list(map(choose, new, old))

    def _at(self, x: Array, members: Array) -> Any:
        return x.at[..., members] if self.axis else x.at[members]

    def _among(self, members: Array) -> Array:
        return members if self.active is None else members & self.active

    def _widened(self, values: Sequence[Any], variables: Any, flags: Any = None) -> list[Any]:
        flags = [True] * len(values) if flags is None else flags
        items = zip(values, variables, flags, strict=True)
        return [
            widened(x, variable, self.width, self.axis) if flag else x
            for x, variable, flag in items
        ]


def reached(closed: Any, flags: Sequence[bool], seen: dict | None = None) -> list[bool]:
    """Which results may depend on the flagged arguments. `seen` is told of every variable."""
    jaxpr, known = getattr(closed, "jaxpr", closed), {} if seen is None else seen
    # The flags stand for the last arguments, which is how loops and branches hand theirs on.
    known.update(zip([*jaxpr.constvars, *jaxpr.invars][::-1], flags[::-1], strict=False))

    def read(atoms: Any) -> list[bool]:
        return [not isinstance(x, Literal) and known.get(x, False) for x in atoms]

    for equation in jaxpr.eqns:
        inputs, name = read(equation.invars), equation.primitive.name
        outputs = [any(inputs)] * len(equation.outvars)
        if name in _CALLS:
            outputs = reached(equation.params[_CALLS[name]], inputs, seen)
        elif seen is not None:
            for key in {"body_jaxpr", "jaxpr", "call"} & set(equation.params):
                reached(equation.params[key], inputs, seen)
            for branch in equation.params.get("branches", ()):
                reached(branch, inputs, seen)
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _carried(body: Any, consts: list[Any], carry: list[Any], items: list[Any]) -> list[bool]:
    """Which parts of a loop's carry come to have lanes. A counter mostly does not."""
    flags = list(map(is_batched, consts + carry + items, body.jaxpr.invars))
    part = slice(len(consts), len(consts) + len(carry))
    while (
        new := [a or b for a, b in zip(flags[part], reached(body, flags), strict=False)]
    ) != flags[part]:
        flags[part] = new
    return flags[part]


def _scan_counts(options: Any) -> tuple[int, ...] | None:
    """How many operands of a scan are constants and carry, as each version of JAX tells it."""
    if "num_consts" in options:
        return options["num_consts"], options["num_carry"]
    return tuple(map(len, options["ft_in"].unpack()[:2])) if "ft_in" in options else None


def _loops(jaxpr: Any) -> Iterator[bool]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name == "while"
        for inner in jaxprs_in_params(equation.params):
            yield from _loops(inner)


def _split(values: list[Any], first: int, second: int) -> tuple[list[Any], ...]:
    return values[:first], values[first : first + second], values[first + second :]
