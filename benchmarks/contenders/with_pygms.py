"""pyGMs' junction tree in a min-fill order. As a script it prints log Z for a UAI file."""

import sys

import numpy as np
import pygms
import pygms.wmb


def exact(path):
    model = pygms.GraphModel(pygms.readUai(path))
    order = pygms.eliminationOrder(model, "minfill")[0]

    def run():
        tree = pygms.wmb.JTree(model, order)
        log_z = tree.msgForward()
        beliefs = tree.beliefs([pygms.VarSet([x]) for x in model.X])
        return {"log_z": log_z, "marginals": np.array([x.table for x in beliefs.values()])}

    return run


if __name__ == "__main__":
    print(exact(sys.argv[1])()["log_z"])
