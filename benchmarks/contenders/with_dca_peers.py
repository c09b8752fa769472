"""with_dca_peers.py PEER FASTA: mean-field Frobenius scores with APC, as plefka prints them.

Each reweights at 80% identity and takes a pseudocount of 0.5.
"""

import json
import sys

import numpy as np


def adabmdca(path):
    from adabmDCA.api.contacts import predict_contacts

    scores = predict_contacts(fasta_path=path, device="cpu", dtype="float32").scores
    return [(i + 1, j + 1, scores[i, j]) for i, j in np.argwhere(np.triu(scores, 1))]


def evcouplings(path):
    from evcouplings.align import Alignment
    from evcouplings.couplings.mean_field import MeanFieldDCA

    with open(path) as file:
        alignment = Alignment.from_file(file)
    # It keeps only the columns in which the first sequence has a residue.
    alignment.matrix[0, alignment.matrix[0] == "-"] = "A"
    alignment.ids[0] = f"s/1-{alignment.L}"
    table = MeanFieldDCA(alignment).fit(theta=0.8, pseudo_count=0.5).ecs
    return table[["i", "j", "cn"]].to_numpy()


def pydca(path):
    from pydca.meanfield_dca.meanfield_dca import MeanFieldDCA

    ranked = MeanFieldDCA(path, "protein", pseudocount=0.5, seqid=0.8).compute_sorted_FN_APC()
    return [(i + 1, j + 1, score) for (i, j), score in ranked]


pairs = globals()[sys.argv[1].lower()](sys.argv[2])
print(json.dumps({"pairs": [(int(i), int(j), float(score)) for i, j, score in pairs]}))
