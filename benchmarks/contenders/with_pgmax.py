"""PGMax has no stopping rule, so it gets the fewest iterations that do, at its better damping."""

import bisect
import types

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

# PGMax 0.6.1 looks for a module that JAX has since moved.
jax.lib.xla_bridge = types.SimpleNamespace(get_backend=jax.extend.backend.get_backend)


def bethe(edges, couplings, fields, truth, tol, gradient):
    from pgmax import fgraph, fgroup, infer, vgroup

    spins = vgroup.NDVarArray(num_states=2, shape=fields.shape)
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

    def fewest(damping):
        def is_enough(count):
            return np.abs(means(fields, count, damping) - truth).max() <= tol

        return bisect.bisect(range(64), False, lo=1, key=is_enough), damping

    def loss(fields):
        found = means(fields, *best)
        return jnp.sum(found**2) / 2, found

    @jax.jit
    def run(fields):
        slope, found = jax.grad(loss, has_aux=True)(fields) if gradient else loss(fields)
        return {"means": found, "gradient": slope if gradient else 0.0}

    best, fields = min(map(fewest, (0.0, 0.5))), jnp.asarray(fields)
    return lambda: run(fields)
