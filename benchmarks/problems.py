"""Seeded problems in plain NumPy, the same for every contender."""

import numpy as np

_LETTERS = np.array(list("-ACDEFGHIKLMNPQRSTVWY"))


def dense(n, scale=0.5, seed=0):
    """A Sherrington-Kirkpatrick model with fields N(0, 0.3²)."""
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.standard_normal((n, n), np.float32), 1) * np.float32(scale / (n - 1) ** 0.5)
    return {"couplings": upper + upper.T, "fields": rng.normal(0, 0.3, n).astype(np.float32)}


def many_dense(count, n, scale=0.5):
    models = [dense(n, scale, seed) for seed in range(count)]
    return {name: np.stack([model[name] for model in models]) for name in models[0]}


def near_critical(n):
    """In a weak field, with a uniform coupling added that takes TAP to its transition."""
    glass, fields = dense(n, 0.9).values()
    for uniform in np.arange(0, 2, 0.002):
        couplings = glass + np.float32(uniform / n * (1 - np.eye(n)))
        if np.linalg.eigvalsh(np.diag(1 + np.sum(couplings**2, axis=1)) - couplings)[0] < 0:
            break
    return {"couplings": couplings, "fields": fields / 100}


def tap_residual(couplings, fields, means):
    """In float64, of one model or the worst of a batch."""
    w, m = np.float64(couplings), np.float64(means)
    direct, reaction = (np.einsum("...ij,...j->...i", *x) for x in [(w, m), (w**2, 1 - m**2)])
    return np.abs(np.tanh(fields + direct - m * reaction) - m).max()


def as_edges(couplings, fields):
    edges = np.argwhere(np.triu(couplings))
    return {"edges": edges, "couplings": couplings[tuple(edges.T)], "fields": fields}


def grid(side):
    """An open square lattice with couplings and fields N(0, 0.3²)."""
    rng, sites = np.random.default_rng(0), np.arange(side**2, dtype=np.int32).reshape(side, side)
    ends = [(sites[:-1], sites[1:]), (sites[:, :-1], sites[:, 1:])]
    edges = np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in ends])
    couplings, fields = rng.normal(0, 0.3, len(edges)), rng.normal(0, 0.3, side**2)
    return {"edges": edges, "couplings": np.float32(couplings), "fields": np.float32(fields)}


def signed_grid(side):
    """With couplings ±0.2: among a million normal ones, some would be too strong for TAP."""
    model = grid(side)
    return model | {"couplings": np.float32(0.2) * np.sign(model["couplings"])}


def random_graph(n, density):
    """The edges of a graph in which each pair is joined with this probability, as in Gset's G1."""
    return np.argwhere(np.triu(np.random.default_rng(0).random((n, n)) < density, 1))


def beliefs(edges, couplings, fields):
    """The means of belief propagation, in float64."""
    targets, sources = np.r_[edges[:, 0], edges[:, 1]], np.r_[edges[:, 1], edges[:, 0]]
    strengths, messages = np.tanh(np.tile(couplings, 2).astype(float)), np.zeros(len(targets))
    for _ in range(200):
        local = fields + np.bincount(targets, messages, len(fields))
        cavity = local[sources] - np.roll(messages, len(edges))
        messages = (messages + np.arctanh(strengths * np.tanh(cavity))) / 2
    return np.tanh(local)


def dense_crf(side, strength, labels=8):
    """Noisy scores for a picture of 16 coloured squares, with a kernel of position and colour."""
    rng = np.random.default_rng(0)
    truth = np.kron(rng.integers(labels, size=(4, 4)), np.ones((side // 4,) * 2, int)).ravel()
    colours = rng.random((labels, 3))[truth] + rng.normal(0, 0.1, (side**2, 3))
    features = np.c_[np.indices((side, side)).reshape(2, -1).T / (side / 8), colours / 0.3]
    noise = rng.normal(0, 0.05, (labels, labels))
    parts = {
        "features": features,
        "strength": strength / side**2,
        "compatibility": np.eye(labels) + noise + noise.T,
        "fields": np.eye(labels)[truth] + rng.normal(0, 1, (side**2, labels)),
    }
    return {name: np.float32(x) for name, x in parts.items()} | {"truth": truth}


def crf_marginals(features, strength, compatibility, fields, truth):
    """The start and each of 500 steps of naive mean field, in float64."""
    squares = sum(np.subtract.outer(x, x) ** 2 for x in np.float64(features.T))
    kernel, path = strength * (np.exp(-squares / 2) - np.eye(len(truth))), [np.zeros(fields.shape)]
    for _ in range(501):
        weights = np.exp(fields + kernel @ path[-1] @ compatibility)
        path.append(weights / weights.sum(axis=1, keepdims=True))
    return np.array(path[1:])


def samples(couplings, fields, count):
    """Rows of ±1 from the heat bath, ten a chain."""
    rng, rounds = np.random.default_rng(1), []
    spins = rng.choice(np.float32([-1, 1]), (len(fields), count // 10))
    for _ in range(70):
        for i, row in enumerate(couplings):
            means = np.tanh(row @ spins + fields[i])
            spins[i] = np.where(means > rng.uniform(-1, 1, count // 10), 1, -1)
        rounds.append(spins.T.astype(np.int8))
    return np.concatenate(rounds[20::5])


def rna_family(rows, columns):
    """Sequences from a few founders, in which each base pairs with its mirror image or mutates."""
    rng = np.random.default_rng(0)
    half = rng.integers(4, size=(4, columns // 2))[rng.integers(4, size=rows)]
    half = np.where(rng.random(half.shape) < 0.5, rng.integers(4, size=half.shape), half)
    bases = np.hstack([half, 3 - half[:, ::-1]])
    bases = np.where(rng.random(bases.shape) < 0.2, rng.integers(4, size=bases.shape), bases)
    return ["".join(row) for row in np.array([*"ACGU"])[bases]]


def potts_samples(couplings, fields, chains=1000):
    """Indicators of shape (samples, n, q) from the heat bath, ten a chain after 200 sweeps."""
    rng, (n, q), rounds = np.random.default_rng(1), fields.shape, []
    identity, rows = np.eye(q, dtype=np.float32), couplings.reshape(n, q, -1)
    x = identity[rng.integers(q, size=(chains, n))]
    for sweep in range(300):
        for i in range(n):
            local = x.reshape(chains, -1) @ rows[i].T + fields[i]
            x[:, i] = identity[np.argmax(local + rng.gumbel(size=local.shape), axis=1)]
        rounds += [x.copy()] if sweep >= 200 and sweep % 10 == 9 else []
    return np.concatenate(rounds)


def write_family(path, rows, columns):
    """Clades of related sequences, in which some pairs of columns covary. Returns those pairs."""
    rng = np.random.default_rng(0)
    profiles = rng.dirichlet(np.full(21, 0.3), columns)
    pairs = np.sort(rng.permutation(columns)[: columns // 2 * 2].reshape(-1, 2), axis=1)
    partners = [(rng.permutation(21), rng.uniform(0.02, 0.3)) for _ in pairs]

    def draw(count):
        states = np.stack([rng.choice(21, count, p=p) for p in profiles], axis=1)
        for (i, j), (partner, share) in zip(pairs, partners, strict=True):
            states[:, j] = np.where(rng.random(count) < share, partner[states[:, i]], states[:, j])
        return states

    founders = draw(rows // 2)[rng.integers(rows // 2, size=rows)]
    states = np.where(rng.random((rows, columns)) < 0.1, draw(rows), founders)
    path.write_text("".join(f">s{k}\n{''.join(_LETTERS[row])}\n" for k, row in enumerate(states)))
    return {(i + 1, j + 1) for i, j in pairs.tolist()}
