"""dwave-samplers' simulated annealing. Its energy is minus the log-weight."""

import time

import dimod
import numpy as np
from dwave.samplers import SimulatedAnnealingSampler


def heat_bath(edges, couplings, fields, chains, sweeps):
    model = dimod.BQM.from_numpy_vectors(-fields, (*edges.T, -couplings), 0.0, "SPIN")
    options = {"beta_schedule_type": "custom", "beta_schedule": np.ones(sweeps), "seed": 1}

    def run():
        found = SimulatedAnnealingSampler().sample(
            model, num_reads=chains, proposal_acceptance_criteria="Gibbs", **options
        )
        return {"spins": found.record.sample[:, np.argsort(list(found.variables))]}

    return run


def max_cut(edges, runs, sweeps, seconds):
    """Each run starts new reads until its CPU seconds are spent, and finishes the last one."""
    n = edges.max() + 1
    model = dimod.BQM.from_numpy_vectors(np.zeros(n), (*edges.T, np.ones(len(edges))), 0.0, "SPIN")
    most = 10 + int(4e8 * seconds / (n * sweeps))  # far more reads than it can finish

    def best(seed):
        end = time.process_time() + seconds
        found = SimulatedAnnealingSampler().sample(
            model,
            num_reads=most,
            num_sweeps=sweeps,
            seed=seed,
            interrupt_function=lambda: time.process_time() > end,
        )
        assert len(found) < most, "The peer ran out of reads before its time was spent."
        return [found.first.sample[node] for node in range(n)]

    return lambda: {"spins": np.array([best(seed) for seed in range(runs)])}
