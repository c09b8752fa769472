"""dwave-samplers, annealing at a constant temperature. Its energy is minus the log-weight."""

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
