"""Belief propagation and its gradient against PGMax, which `make bench` installs."""

import sys
import types

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from timing import heading, race

import plefka as pf

TOL = 1e-5  # the largest error of any mean, against a solution in float64

# PGMax 0.6.1 looks for a module that JAX has since moved.
jax.lib.xla_bridge = types.SimpleNamespace(get_backend=jax.extend.backend.get_backend)
try:
    from pgmax import fgraph, fgroup, infer, vgroup
except ImportError:
    sys.exit("PGMax is missing. Run: make bench")


def pgmax_means(edges, couplings, n):
    """A function from fields, a number of iterations and a damping to the means."""
    spins = vgroup.NDVarArray(num_states=2, shape=(n,))
    graph = fgraph.FactorGraph(variable_groups=spins)
    graph.add_factors(
        fgroup.PairwiseFactorGroup(
            variables_for_factors=[[spins[i], spins[j]] for i, j in edges.tolist()],
            log_potential_matrix=couplings[:, None, None] * np.array([[1, -1], [-1, 1]]),
        )
    )
    bp = infer.build_inferer(graph.bp_state, backend="bp")

    def means(fields, iterations, damping):
        arrays = bp.init(evidence_updates={spins: jnp.stack([-fields, fields], axis=1)})
        arrays = bp.run(arrays, num_iters=iterations, damping=damping, temperature=1.0)
        marginals = infer.get_marginals(bp.get_beliefs(arrays))[spins]
        return marginals[:, 1] - marginals[:, 0]

    return means


def fewest(error):
    """The least number of iterations that meets the tolerance, by bisection."""
    low, high = 0, 128
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if error(middle) <= TOL else (middle, high)
    return high


def compare(title, model, edges, couplings, build):
    heading(f"Bethe, {title}, float32, means to {TOL}")
    fields = model.fields
    with jax.enable_x64(True):
        precise = jax.tree.map(lambda x: x.astype(float) if x.dtype == np.float32 else x, model)
        truth = np.asarray(pf.solve(precise, pf.Bethe()).means)
    peer = pgmax_means(edges, couplings, len(fields))
    counts = {
        d: fewest(lambda k, d=d: np.abs(peer(fields, k, d) - truth).max()) for d in (0.0, 0.5)
    }
    best = min(counts, key=counts.get)
    print(
        f"  PGMax needs {counts[0.0]} iterations undamped, and {counts[0.5]} at its default of 0.5"
    )

    def ours(fields, couplings):
        solution = pf.solve(build(couplings, fields), pf.Bethe(), tol=TOL / 2)
        return jnp.where(solution.converged, solution.means, jnp.nan)

    runs = {
        "plefka": ours,
        "PGMax, best damping": lambda h, _: peer(h, counts[best], best),
        "PGMax, default damping": lambda h, _: peer(h, counts[0.5], 0.5),
    }
    slopes = {k: jax.grad(lambda *x, f=f: jnp.sum(f(*x) ** 2) / 2) for k, f in runs.items()}
    for label, functions in ("means", runs), ("gradient", slopes):
        compiled = {name: jax.jit(function) for name, function in functions.items()}
        times = race({k: lambda f=f: f(fields, model.couplings) for k, f in compiled.items()}, 41)
        ours_found, *others = times.values()
        reference = truth if label == "means" else others[0].result
        ratios = " and ".join(f"{other.warm / ours_found.warm:.1f}" for other in others)
        gap = np.abs(ours_found.result - reference).max()
        print(f"  {label}: speed-up {ratios}; off by {gap:.0e}")


def main():
    dense = pf.sherrington_kirkpatrick(jax.random.key(0), 100, scale=0.5, field_scale=0.3)
    pairs = np.triu_indices(100, 1)
    compare(
        "SK, n = 100, J = 0.5",
        dense,
        np.stack(pairs, 1),
        np.asarray(dense.couplings)[pairs],
        pf.Ising,
    )
    rng = np.random.default_rng(0)
    grid = pf.lattice((50, 50), rng.normal(0, 0.3, 4900), rng.normal(0, 0.3, 2500), periodic=False)
    compare(
        "50 × 50 grid, couplings N(0, 0.3²)",
        grid,
        np.asarray(grid.edges),
        np.asarray(grid.couplings),
        lambda couplings, fields: pf.SparseIsing(grid.edges, couplings, fields),
    )


if __name__ == "__main__":
    main()
