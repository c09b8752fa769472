"""Cases that time batches of solves, and first calls."""

import json
import sys
from pathlib import Path

import numpy as np
import problems
from harness import Entry, race, race_commands
from report import Row, cost, speed_up

TOLERANCE, LOOP = 1e-5, "a hand-written loop"


def _check(job, *sides):
    for side in sides:
        assert problems.tap_residual(job["couplings"], job["fields"], side.result["means"]) < 2e-5


def batches(tiny):
    count, goals = (8, {10: ""}) if tiny else (100, {10: "≥ 1.1", 100: "≥ 1", 300: "≥ 2.5"})
    for n, goal in goals.items():
        job = problems.many_dense(count, n) | {"tol": TOLERANCE}
        ours, loop, gradient = race(
            Entry("ours:batch", job),
            Entry("by_hand:batch", job),
            Entry("ours:batch", job | {"gradient": True}),
            repeats=1 if tiny else 9,
        )
        _check(job, ours, loop, gradient)
        assert np.isfinite(gradient.result["gradient"]).all()
        task = f"TAP under `vmap`, {count} dense models, n = {n}"
        yield speed_up(task, ours, LOOP, loop, goal)
        if n == 100:
            yield Row(
                f"{task}, first call", ours, LOOP, loop, ours.cold / loop.cold, "× the time", "≤ 6"
            )
        yield cost(f"{task}, with a gradient", gradient, "the solves alone", ours)
    if not tiny:
        fields = np.random.default_rng(0).normal(0, 0.3, (count, 1000)).astype(np.float32)
        job = problems.dense(1000) | {"fields": fields, "tol": TOLERANCE}
        ours, loop = race(Entry("ours:batch", job), Entry("by_hand:batch", job), repeats=9)
        _check(job, ours, loop)
        task = f"TAP under `vmap`, {count} sets of fields for one coupling matrix, n = 1,000"
        yield speed_up(task, ours, LOOP, loop, "≥ 0.9")


def straggler(tiny):
    count, n = 8 if tiny else 100, 100
    easy, slow = problems.many_dense(count, n), problems.near_critical(n)
    mixed = {name: np.concatenate([easy[name][1:], slow[name][None]]) for name in easy}
    jobs = [job | {"tol": TOLERANCE} for job in (mixed, easy, slow)]
    names = ("ours:batch", "ours:batch", "ours:tap")
    both, *parts = race(*map(Entry, names, jobs), repeats=1 if tiny else 9)
    _check(mixed, both)
    task = f"TAP under `vmap`, n = {n}, with one model near its phase transition"
    ratio = both.warm / sum(part.warm for part in parts)
    yield Row(
        task,
        both,
        "an easy batch (shown) plus that model alone",
        parts[0],
        ratio,
        "× the time",
        "≤ 1.5",
    )


def start_up(tiny):
    model, runs = problems.dense(100), range(1 if tiny else 7)
    pairs = [
        ("First solve without `jit`", "eager", "scan", "means", "≤ 5"),
        (
            "First solve and gradient under `jit`",
            "tap_gradient",
            "scan_gradient",
            "gradient",
            "≤ 4",
        ),
    ]
    for task, our_name, their_name, result, goal in pairs:
        entries = Entry(f"ours:{our_name}", model), Entry(f"by_hand:{their_name}", model)
        races = sorted(
            (race(*entries, repeats=0) for _ in runs), key=lambda x: x[0].cold / x[1].cold
        )
        ours, scan = races[len(races) // 2]
        assert np.abs(ours.result[result] - scan.result[result]).max() < 1e-3
        against, ratio = "a jitted `scan` of 50 steps", ours.cold / scan.cold
        yield Row(f"{task}, n = 100", ours, against, scan, ratio, "× the time", goal)
    (sweep,) = race(Entry("ours:sweep", {"n": 10 if tiny else 100}), repeats=1 if tiny else 3)
    yield Row(
        "Repeating a `sweep` of 100 solves",
        sweep,
        "the first call",
        None,
        sweep.warm / sweep.cold,
        "× the time",
    )
    script = (
        "import time, jax, equinox, optax; start = time.perf_counter(); import plefka; "
        "print(time.perf_counter() - start)"
    )
    runs = [race_commands([sys.executable, "-c", script], repeats=0)[0] for _ in runs]
    added = float(np.median([float(run.result["out"]) for run in runs]))
    yield Row(
        "`import plefka`",
        runs[0],
        "importing jax, equinox and optax",
        None,
        added,
        " s more",
        "≤ 0.3",
    )


def iterations(tiny):
    command = [sys.executable, Path(__file__).with_name("iterations.py"), *["--tiny"] * tiny]
    (found,) = race_commands(command, repeats=0)
    for task, (cpu, gpu) in json.loads(found.result["out"]).items():
        against = f"CPU block sizes: {cpu[0]:,} sequential iterations, {cpu[1]:,} round trips"
        unit = f" sequential iterations, {gpu[1]:,} round trips"
        yield Row(f"{task}, with GPU block sizes", None, against, None, gpu[0], unit)


CASES = [batches, straggler, start_up, iterations]
