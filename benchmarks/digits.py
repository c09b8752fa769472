"""Held-out log-likelihood against training time for RBMs with 16 hidden units, on binary digits.

For each method and number of epochs, the learning rate is chosen on a validation set, and the
figure is the mean over three seeds on a test set. Compiling is left out of the times.
"""

import functools
import time

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.neural_network import BernoulliRBM

import plefka as pf

EPOCHS, RATES, SEEDS, BATCH = (3, 30, 300), (0.003, 0.01, 0.03, 0.1, 0.3), range(3), 32
DIGITS = np.random.default_rng(0).permutation(np.where(load_digits().data >= 8, 1, -1))
ROWS, VALIDATION, TEST = np.split(DIGITS.astype(np.float32), [1200, 1450])


@functools.partial(jax.jit, static_argnums=1)
def ours(estimator, epochs, rate, seed):
    (start, key), steps = jax.random.split(jax.random.key(seed)), epochs * len(ROWS) // BATCH
    optimizer = optax.adam(lambda step: rate * (1 - step / steps))
    options = {"key": key, "steps": steps, "batch_size": BATCH, "estimator": estimator}
    return pf.train(pf.RBM.from_data(start, ROWS, 16), ROWS, optimizer, **options).model


def peer(batch, epochs, rate, seed):
    found = BernoulliRBM(16, learning_rate=rate, batch_size=batch, n_iter=epochs, random_state=seed)
    found.fit((ROWS + 1) / 2)
    w = found.components_.T / 4  # from 0/1 units to ±1
    return pf.RBM(
        w, found.intercept_visible_ / 2 + w.sum(1), found.intercept_hidden_ / 2 + w.sum(0)
    )


METHODS = {
    "Naive mean field": (ours, pf.PersistentMeans(pf.Weiss())),
    "TAP": (ours, pf.PersistentMeans()),
    "TAP with `restart=0`": (ours, pf.PersistentMeans(restart=0.0)),
    "`Plefka(3)`": (ours, pf.PersistentMeans(pf.Plefka(3))),
    "CD": (ours, pf.ContrastiveDivergence()),
    "PCD": (ours, pf.ContrastiveDivergence(persistent=True)),
    "`BernoulliRBM`, batches of 10": (peer, 10),
    "`BernoulliRBM`, batches of 32": (peer, BATCH),
}


def score(model, rows):
    return np.nan_to_num(pf.log_likelihood(model, rows).mean(), nan=-np.inf)


def cell(learn):
    rate = max(RATES, key=lambda rate: score(learn(rate, 0), VALIDATION))
    start = time.perf_counter()
    models = jax.block_until_ready([learn(rate, seed) for seed in SEEDS])
    seconds = (time.perf_counter() - start) / len(SEEDS)
    return f"{np.mean([score(model, TEST) for model in models]):.2f} in {seconds:.2g} s"


print("| Method |", " | ".join(f"{epochs} epochs" for epochs in EPOCHS), "|")
for name, (function, setting) in METHODS.items():
    cells = (cell(functools.partial(function, setting, epochs)) for epochs in EPOCHS)
    print(f"| {name} |", " | ".join(cells).replace("-", "−"), "|", flush=True)
