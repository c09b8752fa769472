"""thrml, with the two colours of a square grid as its blocks."""

import jax
import jax.numpy as jnp
import thrml
from thrml.models import IsingEBM, IsingSamplingProgram, hinton_init


def heat_bath(edges, couplings, fields, chains, sweeps):
    nodes, side = [thrml.SpinNode() for _ in fields], round(len(fields) ** 0.5)
    pairs = [(nodes[i], nodes[j]) for i, j in edges]
    model = IsingEBM(nodes, pairs, jnp.asarray(fields), jnp.asarray(couplings), jnp.array(1.0))
    blocks = [
        thrml.Block([node for k, node in enumerate(nodes) if sum(divmod(k, side)) % 2 == colour])
        for colour in (0, 1)
    ]
    program = IsingSamplingProgram(model, blocks, clamped_blocks=[])
    schedule = thrml.SamplingSchedule(n_warmup=sweeps, n_samples=1, steps_per_sample=1)

    def chain(key):
        first, second = jax.random.split(key)
        start = hinton_init(first, model, blocks, ())
        return thrml.sample_states(second, program, schedule, start, [], [thrml.Block(nodes)])[0][0]

    run, keys = jax.jit(jax.vmap(chain)), jax.random.split(jax.random.key(0), chains)
    return lambda: {"spins": jnp.where(run(keys), 1, -1)}
