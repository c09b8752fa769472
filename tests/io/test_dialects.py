"""Random files in random dialects are read right or refused, and never read wrong."""

import csv
import io
import random

import numpy as np
import pytest

from plefka.io import read_model, read_table

WORDS = [
    "cough",
    "fièvre",
    "Größe",
    "sore throat",
    "Q1",
    "item_2",
    "año",
    "痛み",
    "Жар",
    "a,b",
    "=x",
]
LABELS = ["0/1", "-1/1", "1/2", "0.0/1.0", "no/yes", "N/Y", "FALSE/TRUE", "/x"]
LABELS += ["Unchecked/Checked", "Not done/Done"]
TITLES = [[], [], [["Results"]], [["Study of 2024"], []], [["# exported"]]]


def written(rng, header, rows):
    separator, text = rng.choice(",;\t| "), io.StringIO()
    comma, case = rng.random() < 0.3, rng.choice([str, str, str.upper, str.lower])

    def cell(x):
        return repr(x).replace(".", "," if comma else ".") if isinstance(x, float) else case(x)

    lines = [[*map(cell, row)] for row in rows]
    for _ in range(rng.choice([0, 0, 2])):
        lines.insert(rng.randrange(len(lines)), [])
    quoting = csv.QUOTE_ALL if separator == " " and any("" in x for x in lines) else 0
    quoting = rng.choice([quoting, quoting, csv.QUOTE_ALL])
    end = rng.choice(["\n", "\r\n", "\r"])
    text.write("".join("".join(title) + end for title in rng.choice(TITLES)))
    writer = csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerows([header] * bool(header) + lines)
    encodings = ["utf-8", "utf-8-sig", "utf-16"] + ["cp1252"] * (max(text.getvalue()) < "Ā")
    return text.getvalue().encode(rng.choice(encodings))


def table(rng, path):
    n, rows = rng.randint(2, 6), rng.randint(8, 40)
    up = np.array([rng.sample([k % 2 for k in range(rows)], rows) for _ in range(n)]).T
    labels, names = rng.choice(LABELS).split("/"), rng.sample(WORDS, n)
    cells = [[labels[x] for x in row] for row in up]
    header = names if rng.random() < 0.8 or not labels[0] else None
    if header and rng.random() < 0.3:
        header, cells = ["id", *names], [[f"p{k}", *row] for k, row in enumerate(cells)]
    path.write_bytes(written(rng, header, cells))
    found = read_table(path)
    wanted = names if header else [str(k + 1) for k in range(n)]
    return (found.spins.tolist(), [*found.names]), ((2 * up - 1).tolist(), wanted)


def spikes(rng, path):
    n, count, start = rng.randint(2, 5), rng.randint(12, 40), rng.choice([0, 3600, 1_700_000_000])
    units, ticks = [k % n for k in range(count)], sorted(rng.sample(range(3000), count))
    prefix, flip = rng.choice(["", "", "u", "unit "]), rng.choice([1, -1])
    rows = [
        [f"{prefix}{u + 1}", start + t / 100][::flip] for u, t in zip(units, ticks, strict=True)
    ]
    header = rng.choice([[], ["unit", "time"], ["Cluster", "t (s)"], ["who", "when"]])[::flip]
    path.write_bytes(written(rng, header, rows))
    bins = np.array(ticks) // 10 - ticks[0] // 10
    wanted = np.full((bins[-1] + 1, n), -1)
    wanted[bins, units] = 1
    return read_table(path, bin_width=0.1).spins.tolist(), wanted.tolist()


def edges(rng, path):
    n, prefix, weighted = rng.randint(4, 8), rng.choice(["", "", "n", "area "]), rng.random() < 0.8
    pairs = rng.sample([(i, j) for i in range(1, n + 1) for j in range(1, i)], rng.randint(3, 6))
    weights = [rng.randint(-300, 300) / 100 if weighted else 1.0 for _ in pairs]
    rows = [[f"{prefix}{i}", f"{prefix}{j}", w] for (i, j), w in zip(pairs, weights, strict=True)]
    header = rng.choice([[], ["source", "target", "weight"], ["Node_A", "Node_B", "J"]])
    header, rows = header[: 2 + weighted], [row[: 2 + weighted] for row in rows]
    if header and rng.random() < 0.5:
        order = rng.sample(range(len(header) + 1), len(header) + 1)
        full = [[*header, "id"], *([*row, str(k)] for k, row in enumerate(rows))]
        header, *rows = ([row[k] for k in order] for row in full)
    path.write_bytes(written(rng, header, rows))
    found = read_model(path)
    names = [name.lower() for name in found.names]
    ends = [frozenset(names[k] for k in edge) for edge in found.model.edges.tolist()]
    wanted = [frozenset(f"{prefix}{k}" for k in pair) for pair in pairs]
    return dict(zip(ends, found.model.couplings.tolist(), strict=True)), dict(
        zip(wanted, weights, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [table, spikes, edges])
def test_no_file_is_read_wrong_and_few_are_refused(tmp_path, kind):
    path, refused = tmp_path / "file", 0
    for seed in range(500):
        try:
            found, wanted = kind(random.Random(seed), path)
        except ValueError as error:
            refused += 1
            assert str(error).startswith(f"{path}: ")  # noqa: PT017
        else:
            assert found == wanted, (seed, path.read_bytes())
    assert refused < 50
