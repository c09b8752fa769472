"""JaxCont's pseudo-arclength continuation, with the stability of each point."""

import jax
import jax.numpy as jnp
import jaxcont as jc
import numpy as np

jax.config.update("jax_enable_x64", True)


def _flow(means, h, args):
    couplings, fields, temperature = args
    return jnp.tanh((couplings @ means + fields + h) / temperature) - means


def branch(couplings, fields, temperature, tol):
    args, start = jax.device_put((couplings, fields, temperature)), -np.ones(len(fields))
    for _ in range(100):  # it must be given a solution to start from
        start = np.tanh((couplings @ start + fields - 1) / temperature)
    problem = jc.bif_problem(_flow, u0=jnp.asarray(start), p0=-1.0, args=args)
    # Its steps are long enough to give it no more points than plefka has. Its tolerance is on a
    # 2-norm, so it is scaled to ask for no more than ours.
    root = len(fields) ** 0.5
    settings = jc.ContinuationPar(ds=0.1, ds_max=root / 12, max_steps=70, newton_tol=tol * root)

    def run():
        found = jc.continuation(problem, p_span=(-1.0, 1.0), settings=settings).branch
        return {"fields": found.params, "means": found.states, "stable": found.stable}

    return run
