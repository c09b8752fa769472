"""plefka's continuation of Weiss's solution in a uniform field from -1 to 1."""

import jax
import numpy as np

import plefka as pf


def branch(couplings, fields, temperature, tol, edges=None):
    jax.config.update("jax_enable_x64", fields.dtype == np.float64)
    couplings, fields = jax.device_put((couplings, fields))

    def family(h):
        if edges is None:
            return pf.Ising(couplings, fields + h), temperature
        return pf.SparseIsing(edges, couplings, fields + h), temperature

    def run():
        init = np.full(len(fields), -0.99)
        found = pf.continuation(family, -1.0, 1.0, pf.Weiss(), init=init, tol=tol)
        rows = (np.asarray(x)[: found.count] for x in (found.parameters, found.means))
        stable = np.asarray(found.eigenvalues)[: found.count] > 0
        return dict(zip(("fields", "means"), rows, strict=True)) | {"stable": stable}

    return run
