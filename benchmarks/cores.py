"""Cases that time work spread over the cores of a CPU."""

import numpy as np
from harness import Entry, race
from report import speed_up


def long_sweep(tiny):
    counts = {10: 256} if tiny else {10: 1_024_000, 50: 64_000}
    for n, count in counts.items():
        job = {"n": n, "count": count}
        ours, in_turn = race(
            Entry("cores:sweep", job), Entry("cores:in_turn", job), repeats=1 if tiny else 3
        )
        assert np.isfinite(ours.result["log_z"]).all()
        np.testing.assert_allclose(ours.result["log_z"], in_turn.result["log_z"], rtol=1e-5)
        task = f"A `sweep` of {count:,} TAP solves, n = {n}"
        yield speed_up(task, ours, "the same batches one after another", in_turn, "≥ 1.6")


CASES = [long_sweep]
