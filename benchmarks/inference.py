"""Cases that time solving, derivatives and linear response."""

import numpy as np
import problems
from harness import Entry, race
from report import Row, cost, speed_up

TAP_TOLERANCE, BETHE_TOLERANCE = 1e-6, 1e-5


def tap(tiny):
    n = 50 if tiny else 2000
    model = problems.dense(n) | {"tol": TAP_TOLERANCE}
    names = ("tap", "tap_gradient", "tap_covariance")
    ours, gradient, covariance, peer, inverse = race(
        *(Entry(f"ours:{name}", model) for name in names),
        Entry("with_optimistix:tap", model, "optimistix"),
        Entry("floors:cholesky_inverse", model),
        repeats=1 if tiny else 9,
    )
    for side in ours, peer:
        assert (
            problems.tap_residual(model["couplings"], model["fields"], side.result["means"]) < 3e-6
        )
    # The gradient of half the squared means by the fields is the covariance times the means.
    response = covariance.result["covariance"] @ ours.result["means"]
    assert np.abs(gradient.result["gradient"] - response).max() < 1e-4
    task = f"TAP, dense, n = {n:,}"
    yield speed_up(task, ours, "optimistix", peer, "≥ 3")
    yield cost(f"{task}, with a gradient", gradient, "the solve alone", ours, "≤ 3")
    yield cost(f"{task}, covariance", covariance, "a Cholesky inverse", inverse, "≤ 1.5")
    if not tiny:
        larger = problems.dense(round(n * 10**0.5)) | {"tol": TAP_TOLERANCE}
        large, small = race(Entry("ours:tap", larger), Entry("ours:tap", model), repeats=7)
        yield cost(f"TAP, dense, n = {round(n * 10**0.5):,}", large, f"n = {n:,}", small)


def tap_steps(tiny):
    n, steps = 30 if tiny else 4000, 20
    for count in (3,) if tiny else (1, 100):
        model = problems.dense(n) | {"steps": steps}
        model["fields"] = np.random.default_rng(0).normal(0, 0.3, (count, n)).astype(np.float32)
        entries = Entry("ours:tap_steps", model), Entry("floors:tap_products", model)
        ours, floor = race(*entries, repeats=1 if tiny else 5)
        assert (
            problems.tap_residual(model["couplings"], model["fields"], ours.result["means"]) < 1e-3
        )
        task = f"{steps} TAP steps, n = {n:,}, {count} field vector{'s' * (count > 1)}"
        yield cost(task, ours, "the matrix products alone", floor, "≤ 1.5")


def bethe(tiny):
    n, side = (10, 4) if tiny else (100, 50)
    dense, grid = problems.dense(n), problems.grid(side)
    cases = [
        (f"dense, n = {n}", dense, problems.as_edges(**dense)),
        (f"{side} × {side} lattice", grid, grid),
    ]
    for name, model, graph in cases[tiny:]:
        # The residual is that of one message, and a mean adds up those of all its neighbours.
        tol = BETHE_TOLERANCE / (10 if model is dense else 2)
        target = {"truth": problems.beliefs(**graph), "tol": BETHE_TOLERANCE}
        for gradient in False, True:
            ours, peer = race(
                Entry("ours:bethe", model | {"tol": tol, "gradient": gradient}),
                Entry("with_pgmax:bethe", graph | target | {"gradient": gradient}, "PGMax"),
                repeats=1 if tiny else 5,
            )
            for each in filter(None, (ours, peer)):
                assert np.abs(each.result["means"] - target["truth"]).max() <= BETHE_TOLERANCE
                assert np.abs(each.result["gradient"] - ours.result["gradient"]).max() < 1e-3
            task = f"Bethe, {name}" + ", with a gradient" * gradient
            yield speed_up(task, ours, "PGMax", peer, "≥ 3")


def lattices(tiny):
    sides = (3, 10) if tiny else (100, 316, 1000)
    for name in ("TAP",) if tiny else ("TAP", "Bethe"):
        models = [problems.signed_grid(side) | {"name": name} for side in sides]
        *found, gradient = race(
            *(Entry("ours:lattice", model) for model in models),
            Entry("ours:lattice", models[-1] | {"gradient": True}),
            repeats=1 if tiny else 3,
        )
        assert all(each.result["converged"] for each in found)
        assert np.isfinite(gradient.result["gradient"]).all()
        for k in range(1, len(sides)):
            small, large = (each.warm / each.result["steps"] for each in found[k - 1 : k + 1])
            task, against = f"{name}, {sides[k]:,}² lattice", f"a {sides[k - 1]}² lattice"
            yield Row(task, found[k], against, found[k - 1], large / small, "× the time per step")
        yield Row(
            f"{task}, with a gradient", gradient, "", None, gradient.megabytes / 1e3, " GB", "≤ 2"
        )


def sparse_series(tiny):
    side, steps = 8 if tiny else 256, 60
    model = problems.signed_grid(side)
    whole, fourth, second = race(
        Entry("ours:series", model | {"order": 4}),
        *(Entry("ours:series_steps", model | {"order": k, "steps": steps}) for k in (4, 2)),
        repeats=1 if tiny else 5,
    )
    assert np.abs(whole.result["means"] - fourth.result["means"]).max() < 1e-4
    assert np.isfinite(whole.result["by_couplings"]).all()
    task = f"Plefka(4), {side}² lattice, with a gradient"
    yield Row(task, whole, "", None, whole.megabytes / 1e3, " GB", "≤ 2")
    yield cost(
        f"{steps} Plefka(4) steps, {side}² lattice", fourth, "as many TAP steps", second, "≤ 10"
    )


def kikuchi(tiny):
    side = 8 if tiny else 256
    model = problems.signed_grid(side)
    (ours,) = race(Entry("ours:kikuchi", model), repeats=1)
    # With such weak couplings, the squares correct Bethe's means only slightly.
    assert 1e-4 < np.abs(ours.result["means"] - problems.beliefs(**model)).max() < 0.03
    assert np.isfinite(ours.result["by_couplings"]).all()
    task = f"Kikuchi, {side}² lattice, with a gradient"
    yield Row(task, ours, "", None, ours.megabytes / 1e3, " GB", "≤ 2")


def message_steps(tiny):
    side = 10 if tiny else 1000
    model = problems.signed_grid(side) | {"steps": 20}
    entries = Entry("ours:bethe_steps", model), Entry("floors:message_traffic", model)
    ours, floor = race(*entries, repeats=1 if tiny else 5)
    assert ours.result["residual"] < 1e-4
    yield cost(f"20 Bethe steps, {side:,}² lattice", ours, "the gathers and sums alone", floor)


def low_rank(tiny):
    rng, (p, n) = np.random.default_rng(0), (2, 200) if tiny else (20, 200_000)
    signs = rng.choice(np.float32([-1, 1]), (p, n))
    model = {"patterns": signs * np.float32((1.5 / n) ** 0.5), "fields": signs[0] / 20}
    (ours,) = race(Entry("ours:hopfield", model), repeats=1 if tiny else 3)
    overlap = signs[0] @ ours.result["means"] / n
    assert abs(overlap - np.tanh(1.5 * overlap + 0.05)) < 0.02 < 0.8 < overlap
    assert np.isfinite(ours.result["gradient"]).all()
    task = f"TAP, Hopfield network, n = {n:,}, {p} patterns, with a gradient"
    yield Row(task, ours, "", None, ours.megabytes / 1e3, " GB", "≤ 1")


def image(tiny):
    side, steps = 8 if tiny else 512, 20
    kernel = np.float32(0.04 * (1 - np.pad([[1]], 2)))
    fields = np.random.default_rng(0).normal(0, 1, (side**2, 8)).astype(np.float32)
    model, task = {"kernel": kernel, "fields": fields}, f"{side}² pixels of 8 labels, 5 × 5 kernel"
    for name in ("Weiss", "TAP")[: 1 if tiny else 2]:
        fixed = model | {"name": name, "steps": steps}
        whole, ours, floor = race(
            Entry("ours:image", model | {"name": name}),
            Entry("ours:image_steps", fixed),
            Entry("floors:convolutions", fixed),
            repeats=1 if tiny else 3,
        )
        assert np.abs(whole.result["means"] - ours.result["means"]).max() < 1e-4
        assert np.isfinite(whole.result["gradient"]).all()
        size = whole.megabytes / 1e3
        yield Row(f"{name}, {task}, with a gradient", whole, "", None, size, " GB", "≤ 2")
        yield cost(f"{steps} {name} steps, {task}", ours, "the convolutions alone", floor, "≤ 2")


def crf(tiny):
    side, tol = 8 if tiny else 32, 1e-4
    for kind, strength in [("weak", 30), ("strong", 100)][: 1 if tiny else 2]:
        model = problems.dense_crf(side, strength)
        path = problems.crf_marginals(**model)
        steps = np.argmax(np.abs(path - path[-1]).max(axis=(1, 2)) < 0.99 * tol)
        ours, peer = race(
            Entry("ours:crf", model | {"name": "Weiss", "tol": tol / 5}),
            Entry("by_hand:crf", model | {"steps": steps}),
            repeats=1 if tiny else 9,
        )
        for each in ours, peer:
            assert np.abs(each.result["means"] - path[-1]).max() <= tol
        for name, found in ours.result.items():
            assert np.abs(found - peer.result[name]).max() <= 1e-2 * np.abs(found).max()
        task = f"A training step of a dense CRF, {side}² pixels of 8 labels, {kind} couplings"
        yield speed_up(task, ours, f"a `scan` of {steps} steps", peer, "≥ 1")


def large_crf(tiny):
    side = 8 if tiny else 128
    for name in ("TAP",) if tiny else ("Weiss", "TAP"):
        (ours,) = race(Entry("ours:crf", problems.dense_crf(side, 30) | {"name": name}), repeats=0)
        assert all(np.isfinite(x).all() for x in ours.result.values())
        task = f"{name}, dense CRF, {side}² pixels of 8 labels, with a gradient"
        yield Row(task, ours, "", None, ours.megabytes / 1e3, " GB", "≤ 1.5")


CASES = [
    tap,
    tap_steps,
    bethe,
    lattices,
    sparse_series,
    kikuchi,
    message_steps,
    low_rank,
    image,
    crf,
    large_crf,
]
