"""The cost of a step from 10⁴ to 10⁶ spins, and the peak memory with a gradient."""

import resource
import subprocess
import sys

import equinox as eqx
import numpy as np
from timing import heading, race

import plefka as pf


def measure(name, side):
    rng, free_energy = np.random.default_rng(0), getattr(pf, name)()
    couplings = rng.choice([-0.2, 0.2], 2 * side**2)
    model = pf.lattice((side, side), couplings, rng.normal(0, 0.3, side**2))

    @eqx.filter_jit
    @eqx.filter_grad
    def gradient(model):
        return (pf.solve(model, free_energy).means ** 2).sum()

    times = race(
        {
            f"{name}, {side**2:,} spins": lambda: pf.solve(model, free_energy),
            "  with the gradient of the means": lambda: gradient(model),
        },
        repeats=3 if side > 500 else 11,
    )
    solve, slopes = times.values()
    assert solve.result.converged
    assert np.isfinite(slopes.result.couplings).all()
    each = 1e9 * solve.warm / solve.result.steps / side**2
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    print(f"    {solve.result.steps} steps, {each:.0f} ns a step and spin, peak {peak:.2f} GB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        heading("Square lattices, couplings ±0.2, float32")
        for name in ("Weiss", "TAP", "Bethe"):
            for side in (100, 316, 1000):
                subprocess.run([sys.executable, "-u", __file__, name, str(side)], check=True)
