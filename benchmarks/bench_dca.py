"""Mean-field contact prediction against adabmDCA, each side in a new process.

    python benchmarks/bench_dca.py [PEER_PYTHON]

PEER_PYTHON is an interpreter with adabmdca 1.0. Both sides read the same simulated family, drop
duplicates, reweight at 80% identity, and give Frobenius scores with APC at a pseudocount of 0.5,
in float32 on the CPU. No cache of compiled code is used.

Accuracy is the number of planted pairs found. The scores are not identical: adabmDCA also gives a
pseudocount to two different letters of one column, and needs over 80% identity, not at least 80%.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LETTERS = np.array(list("-ACDEFGHIKLMNPQRSTVWY"))
OURS = "from plefka._cli import main; main()"
PEER = """
import json, sys, numpy as np
from adabmDCA.api.contacts import predict_contacts
scores = predict_contacts(fasta_path=sys.argv[1], device="cpu", dtype="float32").scores
i, j = np.triu_indices(len(scores), 1)
print(json.dumps({"pairs": [*zip((i + 1).tolist(), (j + 1).tolist(), scores[i, j].tolist())]}))
"""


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
    path.write_text("".join(f">s{k}\n{''.join(LETTERS[row])}\n" for k, row in enumerate(states)))
    return {(i + 1, j + 1) for i, j in pairs.tolist()}


def measure(arguments):
    """Wall seconds, CPU seconds, peak megabytes and the score of each pair."""
    settings = os.environ | {"PLEFKA_CACHE_DIR": "", "JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        start = time.perf_counter()
        child = subprocess.Popen(arguments, stdout=out, stderr=err, env=settings)
        _, status, usage = os.wait4(child.pid, 0)
        wall, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        out.seek(0), err.seek(0)
        if child.returncode:
            sys.exit(f"{arguments[0]} failed:\n{err.read().decode()}")
        scores = {(i, j): score for i, j, score in json.load(out)["pairs"]}
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return wall, usage.ru_utime + usage.ru_stime, megabytes, scores


def compare(rows, columns, peer, repeats):
    print(f"\nMean-field DCA, {rows:,} sequences × {columns} columns, median of {repeats}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "family.fasta")
        planted = write_family(path, rows, columns)
        ours = [sys.executable, "-c", OURS, "contacts", path, "--drop-duplicates", "--json"]
        sides = {"plefka": ours} | ({"adabmDCA": [peer, "-c", PEER, path]} if peer else {})
        # They take turns, so that a busy machine slows them alike.
        rounds = [{name: measure(x) for name, x in sides.items()} for _ in range(repeats)]
    results = {}
    for name in sides:
        wall, cpu, memory = (statistics.median(row[name][k] for row in rounds) for k in range(3))
        scores = rounds[0][name][3]
        top = sorted(scores, key=scores.get, reverse=True)[: len(planted)]
        found = len(planted.intersection(top))
        results[name] = wall, cpu, memory, found, [scores[pair] for pair in sorted(scores)]
        print(
            f"  {name:<9} wall {wall:6.2f} s   CPU {cpu:6.2f} s   peak {memory:6.0f} MB   "
            f"planted pairs found {found} of {len(planted)}"
        )
    return results


def is_installed(peer):
    try:
        return not subprocess.run([peer, "-c", "import adabmDCA"], capture_output=True).returncode
    except OSError:
        return False


def main():
    peer = sys.argv[1] if len(sys.argv) > 1 and is_installed(sys.argv[1]) else None
    results = compare(2030, 195, peer, repeats=5)
    if peer is None:
        print("  adabmDCA  missing: pass a Python interpreter that has it")
    else:
        ours, theirs = results.values()
        agreement = np.corrcoef(ours[4], theirs[4])[0, 1]
        print(
            f"  adabmDCA takes {theirs[0] / ours[0]:.2f}× the time, {theirs[1] / ours[1]:.2f}× the "
            f"CPU and {theirs[2] / ours[2]:.2f}× the memory; scores correlate at {agreement:.5f}"
        )
        if ours[3] < theirs[3]:
            sys.exit("plefka finds fewer of the planted pairs, so the times do not compare.")
    compare(5000, 500, None, repeats=1)


if __name__ == "__main__":
    main()
